# YOLOv3 on Darknet-53.
_base_ = ["mmdet::yolo/yolov3_d53_8xb8-ms-608-273e_coco.py", "../_base_/scoring.py"]

model = dict(
    backbone=dict(norm_eval=False, init_cfg=None),  # by default its BatchNorm layers are frozen
    test_cfg=dict(_base_.scoring, conf_thr=_base_.scoring.score_thr),
)
