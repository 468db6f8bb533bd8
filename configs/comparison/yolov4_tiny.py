# YOLOv4-tiny (Wang, Bochkovskiy and Liao, arXiv 2011.08036), with YOLOv3's head on two levels.
_base_ = "yolov3.py"

model = dict(
    backbone=dict(_delete_=True, _scope_="weedet_mm", type="CSPDarknetTiny"),
    neck=dict(_delete_=True, _scope_="weedet_mm", type="YOLOv4TinyNeck"),
    bbox_head=dict(
        in_channels=[256, 384],
        out_channels=[512, 256],
        featmap_strides=[32, 16],
        anchor_generator=dict(
            base_sizes=[[(81, 82), (135, 169), (344, 319)], [(23, 27), (37, 58), (81, 82)]],
            strides=[32, 16],
        ),
    ),
)
