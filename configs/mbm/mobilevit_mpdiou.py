# Ablation: C2f-MobileViTv3 and MPDIoU.
_base_ = "mobilevit.py"

model = dict(bbox_head=dict(loss_bbox=dict(_delete_=True, type="MPDIoULoss", loss_weight=7.5)))
