# The last three rows of ablation.yaml, against the middle one. It shares that study's runs.
title: C2fDWR and InnerMPDIoU on soy
data: data/soy
size: 256
epochs: 16
batch: 16
seeds: [0, 1, 2]
overrides:
  train_cfg.val_interval: 4
baseline: RevCol + C2fDWR + Slimneck
models:
  - name: RevCol + Slimneck
    config: weedet_mm::rvdr/revcol_slimneck.py
  - name: RevCol + C2fDWR + Slimneck
    config: weedet_mm::rvdr/revcol_dwr_slimneck.py
  - name: RVDR-YOLOv8
    config: weedet_mm::rvdr/rvdr.py
