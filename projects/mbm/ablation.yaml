# The paper's ablation table.
# Name your own photos with --data.
title: YOLOv8-MBM ablation
data: data/wheat_artemisia
size: 640
epochs: 300
batch: 32
seeds: [0, 1, 2]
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
