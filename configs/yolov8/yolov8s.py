# MMYOLO's YOLOv8s, with configurable blocks. Channel counts are before `widen_factor`.
_base_ = "../_base_/scoring.py"

default_scope = "weedet_mm"

model = dict(
    type="YOLODetector",
    data_preprocessor=dict(
        type="HostBoxesPreprocessor", mean=[0, 0, 0], std=[255, 255, 255], bgr_to_rgb=True
    ),
    backbone=dict(
        type="PluggableCSPDarknet",
        last_stage_out_channels=1024,
        deepen_factor=0.33,
        widen_factor=0.5,
    ),
    neck=dict(
        type="PluggablePAFPN",
        in_channels=[256, 512, 1024],
        out_channels=[256, 512, 1024],
        deepen_factor=0.33,
        widen_factor=0.5,
    ),
    bbox_head=dict(
        type="PixelYOLOv8Head",
        head_module=dict(
            type="YOLOv8HeadModule",
            num_classes=None,  # every `num_classes` is set from the dataset
            in_channels=[256, 512, 1024],
            widen_factor=0.5,
        ),
        loss_cls=dict(
            type="mmdet.CrossEntropyLoss", use_sigmoid=True, reduction="none", loss_weight=0.5
        ),
        loss_bbox=dict(
            type="SyncFreeIoULoss",
            iou_mode="ciou",
            bbox_format="xyxy",
            reduction="sum",
            loss_weight=7.5,
            return_iou=False,
        ),
        # 1.5, divided among the four edges of a box.
        loss_dfl=dict(type="mmdet.DistributionFocalLoss", loss_weight=0.375),
    ),
    train_cfg=dict(
        assigner=dict(
            type="SparseTaskAlignedAssigner",
            num_classes=None,
            use_ciou=True,
            topk=10,
            alpha=0.5,
            beta=6.0,
            eps=1e-9,
        )
    ),
    test_cfg=dict(_base_.scoring, nms_pre=30000),
)
