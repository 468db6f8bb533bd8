# Ablation: C2f-MobileViTv3 at stride 16.
_base_ = "baseline.py"

model = dict(backbone=dict(blocks=dict(stage3=dict(type="C2fMobileViTv3"))))
