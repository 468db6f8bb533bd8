# Sprig with 1.5 times the channels.
_base_ = "sprig.py"

model = dict(
    backbone=dict(channels=[32, 48, 96, 192]),
    neck=dict(in_channels=[48, 96, 192]),
    bbox_head=dict(head_module=dict(in_channels=[48, 96, 192], feat_channels=48)),
)
