# YOLOv8-MBM, and the last ablation row: C2f-MobileViTv3, BiFPN and MPDIoU.
_base_ = "mobilevit_bifpn.py"

model = dict(bbox_head=dict(loss_bbox=dict(_delete_=True, type="MPDIoULoss", loss_weight=7.5)))
