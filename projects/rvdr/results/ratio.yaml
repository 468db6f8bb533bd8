# The paper's sweep of InnerMPDIoU's ratio, at a budget that two CPU cores can afford.
title: InnerMPDIoU's ratio on sesame
data: data/sesame
roles: {crop: crop, weed: weed}
size: 128
epochs: 24
batch: 8
seeds: [0, 1, 2]
split: val  # this chooses a setting, so it stays off the test photos
overrides:
  train_cfg.val_interval: 12
models:
  - name: RVDR
    config: weedet_mm::rvdr/rvdr.py
grid:
  model.bbox_head.loss_bbox.ratio: [0.71, 0.81, 0.91, 1, 1.15, 1.17, 1.25, 1.27, 1.35]
baseline: RVDR ratio=1  # plain MPDIoU
