_base_ = "yolov8s.py"

model = dict(
    backbone=dict(last_stage_out_channels=768, deepen_factor=0.67, widen_factor=0.75),
    neck=dict(
        in_channels=[256, 512, 768],
        out_channels=[256, 512, 768],
        deepen_factor=0.67,
        widen_factor=0.75,
    ),
    bbox_head=dict(head_module=dict(in_channels=[256, 512, 768], widen_factor=0.75)),
)
