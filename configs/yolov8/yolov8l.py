_base_ = "yolov8s.py"

model = dict(
    backbone=dict(last_stage_out_channels=512, deepen_factor=1.0, widen_factor=1.0),
    neck=dict(
        in_channels=[256, 512, 512],
        out_channels=[256, 512, 512],
        deepen_factor=1.0,
        widen_factor=1.0,
    ),
    bbox_head=dict(head_module=dict(in_channels=[256, 512, 512], widen_factor=1.0)),
)
