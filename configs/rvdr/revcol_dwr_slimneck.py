# Ablation row 5: C2fDWR blocks inside RevCol.
_base_ = "revcol_slimneck.py"

model = dict(backbone=dict(block_cfg=dict(type="C2fDWR")))
