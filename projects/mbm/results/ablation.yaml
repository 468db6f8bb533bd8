# The paper's ablation, at a budget that two CPU cores can afford.
title: YOLOv8-MBM ablation on sesame
data: data/sesame
roles: {crop: crop, weed: weed}
size: 128
epochs: 12
batch: 8
seeds: [0, 1, 2]
overrides:
  train_cfg.val_interval: 6
models:
  - name: YOLOv8s
    config: weedet_mm::mbm/baseline.py
  - name: MobileViTv3
    config: weedet_mm::mbm/mobilevit.py
  - name: BiFPN
    config: weedet_mm::mbm/bifpn.py
  - name: MobileViTv3 + BiFPN
    config: weedet_mm::mbm/mobilevit_bifpn.py
  - name: MPDIoU
    config: weedet_mm::mbm/mpdiou.py
  - name: MobileViTv3 + MPDIoU
    config: weedet_mm::mbm/mobilevit_mpdiou.py
  - name: BiFPN + MPDIoU
    config: weedet_mm::mbm/bifpn_mpdiou.py
  - name: YOLOv8-MBM
    config: weedet_mm::mbm/mbm.py
