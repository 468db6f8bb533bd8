# EfficientDet-D1 (Tan, Pang and Le, arXiv 1911.09070). Its anchors and matching are RetinaNet's.
_base_ = ["mmdet::_base_/models/retinanet_r50_fpn.py", "../_base_/scoring.py"]

model = dict(
    backbone=dict(
        _delete_=True,
        type="EfficientNet",
        arch="b1",
        out_indices=(3, 4, 5),
        act_cfg=dict(type="SiLU", inplace=True),
    ),
    neck=dict(
        _delete_=True,
        _scope_="weedet_mm",
        type="SeparableBiFPN",
        in_channels=[40, 112, 320],
        out_channels=88,
        num_layers=4,
    ),
    bbox_head=dict(
        _scope_="weedet_mm",
        type="EfficientDetHead",
        in_channels=88,
        feat_channels=88,
        stacked_convs=3,
        loss_cls=dict(gamma=1.5),
        # The published weight, 50, is for the mean over a box's four sides of a Huber loss, which
        # is beta times this one.
        loss_bbox=dict(type="SmoothL1Loss", beta=0.1, loss_weight=50 * 0.1 / 4),
    ),
    train_cfg=dict(assigner=dict(neg_iou_thr=0.5)),
    test_cfg=_base_.scoring,
)
