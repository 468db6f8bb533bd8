# Ablation row 2: the RevCol backbone, whose two finer outputs have half the channels.
_base_ = "baseline.py"

model = dict(backbone=dict(type="RevCol"), neck=dict(in_channels=[128, 256, 1024]))
