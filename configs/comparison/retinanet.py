# RetinaNet on ResNet-18.
_base_ = ["mmdet::retinanet/retinanet_r18_fpn_1x_coco.py", "../_base_/scoring.py"]

imagenet_weights = "timm/resnet18.a1_in1k"

model = dict(
    # The inherited frozen stage and BatchNorm would stay untrained when training from scratch.
    backbone=dict(frozen_stages=-1, norm_eval=False, init_cfg=None),
    test_cfg=_base_.scoring,
)

optim_wrapper = dict(optimizer=dict(lr=0.001))  # its neck and head have no BatchNorm
