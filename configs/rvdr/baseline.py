# Ablation row 1: YOLOv8n.
_base_ = "../yolov8/yolov8n.py"
