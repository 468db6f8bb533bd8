# YOLOv9-E (Wang, Yeh and Liao, arXiv 2402.13616), without its auxiliary head.
_base_ = "../yolov8/yolov8l.py"

model = dict(
    backbone=dict(_delete_=True, type="DualGELAN"),
    neck=dict(
        in_channels=[512, 1024, 512],
        num_csp_blocks=2,
        block_cfg=dict(type="GELAN"),
        last_block_cfg=dict(type="GELAN", mid_channels=1024),
        downsample_cfg=dict(type="PoolingDownsample"),
    ),
)
