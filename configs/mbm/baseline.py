# Ablation: YOLOv8s.
_base_ = "../yolov8/yolov8s.py"
