# SSD on VGG16, with its extra layers and anchors fitted to the input size.
_base_ = ["mmdet::_base_/models/ssd300.py", "../_base_/scoring.py"]

imagenet_weights = "timm/vgg16.tv_in1k"

model = dict(
    data_preprocessor=dict(std=[58.395, 57.12, 57.375]),  # the inherited 1 is for Caffe's weights
    backbone=dict(init_cfg=None),
    neck=dict(_scope_="weedet_mm", type="FittedSSDNeck", input_side=None),
    bbox_head=dict(
        anchor_generator=dict(
            _delete_=True,
            _scope_="weedet_mm",
            type="FittedSSDAnchorGenerator",
            ratios=[[2], [2, 3], [2, 3], [2, 3], [2], [2]],
            input_side=None,
        )
    ),
    test_cfg=_base_.scoring,
)

optim_wrapper = dict(optimizer=dict(lr=0.001))  # it has no BatchNorm
