# RVDR-YOLOv8 with the block from c2f_se.py in its neck.
_base_ = "weedet_mm::rvdr/rvdr.py"

custom_imports = dict(imports=["c2f_se"])  # imported from this config's directory

model = dict(neck=dict(block_cfg=dict(type="C2fSE")))
