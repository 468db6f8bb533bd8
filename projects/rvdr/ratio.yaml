# The paper's sweep of InnerMPDIoU's ratio.
# Name your own photos with --data.
title: InnerMPDIoU's ratio
data: data/weed25
size: 640
epochs: 300
batch: 32
seeds: [0, 1, 2]
split: val  # this chooses a setting, so it stays off the test photos
models:
  - name: RVDR
    config: weedet_mm::rvdr/rvdr.py
grid:
  model.bbox_head.loss_bbox.ratio: [0.71, 0.81, 0.91, 1, 1.15, 1.17, 1.25, 1.27, 1.35]
baseline: RVDR ratio=1  # plain MPDIoU
