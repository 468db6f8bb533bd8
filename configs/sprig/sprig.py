# Sprig: dense ReLU convs with YOLOv8's losses, designed for measured latency on a CPU.
_base_ = "../yolov8/yolov8n.py"

model = dict(
    backbone=dict(_delete_=True, type="SprigNet", channels=[32, 32, 64, 128], depths=[1, 2, 1]),
    neck=dict(_delete_=True, type="SumPAFPN", in_channels=[32, 64, 128]),
    bbox_head=dict(
        head_module=dict(
            type="NarrowHeadModule", in_channels=[32, 64, 128], widen_factor=1, feat_channels=32
        )
    ),
)

optim_wrapper = dict(optimizer=dict(lr=0.025))  # it underfits at the default learning rate
