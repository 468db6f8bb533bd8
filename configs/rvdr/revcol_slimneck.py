# Ablation row 4: RevCol and the slim neck.
_base_ = "revcol.py"

model = dict(neck=dict(type="SlimNeck"))
