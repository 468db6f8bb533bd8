_base_ = "yolov8l.py"

model = dict(
    backbone=dict(widen_factor=1.25),
    neck=dict(widen_factor=1.25),
    bbox_head=dict(head_module=dict(widen_factor=1.25)),
)
