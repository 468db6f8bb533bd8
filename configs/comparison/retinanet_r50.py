# RetinaNet on ResNet-50, as first published.
_base_ = "retinanet.py"

imagenet_weights = "timm/resnet50.a1_in1k"

model = dict(backbone=dict(depth=50), neck=dict(in_channels=[256, 512, 1024, 2048]))
