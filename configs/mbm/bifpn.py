# Ablation: the weighted BiFPN neck.
_base_ = "baseline.py"

model = dict(neck=dict(type="WeightedBiFPN"))
