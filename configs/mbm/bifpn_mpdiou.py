# Ablation: BiFPN and MPDIoU.
_base_ = "bifpn.py"

model = dict(bbox_head=dict(loss_bbox=dict(_delete_=True, type="MPDIoULoss", loss_weight=7.5)))
