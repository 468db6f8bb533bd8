# RVDR-YOLOv8, and ablation row 6: the InnerMPDIoU loss.
_base_ = "revcol_dwr_slimneck.py"

model = dict(
    bbox_head=dict(
        loss_bbox=dict(_delete_=True, type="InnerMPDIoULoss", ratio=1.25, loss_weight=7.5)
    )
)
