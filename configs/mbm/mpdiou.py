# Ablation: the MPDIoU loss.
_base_ = "baseline.py"

model = dict(bbox_head=dict(loss_bbox=dict(_delete_=True, type="MPDIoULoss", loss_weight=7.5)))
