# Faster R-CNN on VGG16's last conv, as first published.
_base_ = ["mmdet::_base_/models/faster-rcnn_r50-caffe-dc5.py", "../_base_/scoring.py"]

imagenet_weights = "timm/vgg16.tv_in1k"

model = dict(
    # The inherited preprocessor is for Caffe's weights: BGR, with a std of 1.
    data_preprocessor=dict(
        mean=[123.675, 116.28, 103.53], std=[58.395, 57.12, 57.375], bgr_to_rgb=True
    ),
    backbone=dict(_delete_=True, type="mmpretrain.VGG", depth=16, with_last_pool=False),
    rpn_head=dict(
        in_channels=512,
        feat_channels=512,
        anchor_generator=dict(
            _scope_="weedet_mm", type="FittedAnchorGenerator", scales=[8, 16, 32], input_side=None
        ),
    ),
    roi_head=dict(
        bbox_roi_extractor=dict(out_channels=512),
        bbox_head=dict(in_channels=512, fc_out_channels=4096),
    ),
    # Train anchors that cross the image border, or most plants there would match no anchor.
    train_cfg=dict(rpn=dict(allowed_border=-1)),
    test_cfg=dict(rpn=dict(max_per_img=300), rcnn=_base_.scoring),
)

# Orthogonalizing the 4096 x 25088 layer would cost more than the rest of a step.
optim_wrapper = dict(optimizer=dict(type="AdamW", lr=0.0001, fused=True))
