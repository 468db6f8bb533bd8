# ../ablation.yaml, cut to what 2 CPU cores can train in under three hours.
title: RVDR-YOLOv8 ablation on soy
data: data/soy
size: 256
epochs: 16
batch: 16
seeds: [0, 1, 2]
overrides:
  train_cfg.val_interval: 4
models:
  - name: YOLOv8n
    config: weedet_mm::rvdr/baseline.py
  - name: RevCol
    config: weedet_mm::rvdr/revcol.py
  - name: Slimneck
    config: weedet_mm::rvdr/slimneck.py
  - name: RevCol + Slimneck
    config: weedet_mm::rvdr/revcol_slimneck.py
  - name: RevCol + C2fDWR + Slimneck
    config: weedet_mm::rvdr/revcol_dwr_slimneck.py
  - name: RVDR-YOLOv8
    config: weedet_mm::rvdr/rvdr.py
