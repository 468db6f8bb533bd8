# Ablation: C2f-MobileViTv3 and BiFPN.
_base_ = "mobilevit.py"

model = dict(neck=dict(type="WeightedBiFPN"))
