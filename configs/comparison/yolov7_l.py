# YOLOv7-l. Its class and objectness loss weights are as published, for 80 classes and 640 px.
_base_ = ["mmyolo::yolov7/yolov7_l_syncbn_fast_8x16b-300e_coco.py", "../_base_/scoring.py"]

scaled = dict(_scope_="weedet_mm", type="ScaledCrossEntropyLoss")
model = dict(
    bbox_head=dict(loss_cls=dict(scaled, num_classes=None), loss_obj=dict(scaled, input_side=None)),
    test_cfg=_base_.scoring,
)
