# Ablation row 3: the slim neck.
_base_ = "baseline.py"

model = dict(neck=dict(type="SlimNeck"))
