# The paper's ablation and per-class tables.
# Name your own photos with --data.
title: RVDR-YOLOv8 ablation
data: data/weed25
size: 640
epochs: 300
batch: 32
seeds: [0, 1, 2]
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
