# YOLOv5nu: YOLOv5n's backbone and neck with YOLOv8's head.
_base_ = "../yolov8/yolov8n.py"

model = dict(
    backbone=dict(_delete_=True, type="YOLOv5CSPDarknet", deepen_factor=0.33, widen_factor=0.25),
    neck=dict(type="YOLOv5PAFPN", num_csp_blocks=3),
)
