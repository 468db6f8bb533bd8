# The largest detectors beside ours, at a budget that Faster R-CNN can afford on one CPU core.
title: Detectors on sesame
data: data/sesame
roles: {crop: crop, weed: weed}
size: 160
epochs: 8
batch: 8
seeds: [0, 1, 2]
overrides:
  train_cfg.val_interval: 4
baseline: RVDR-YOLOv8
models:
  - name: Faster R-CNN
    config: weedet_mm::comparison/faster_rcnn.py
    pretrained: true
    seeds: [0]
    overrides:
      model.train_cfg.rcnn.sampler.num: 128  # as its authors trained it; MMDetection takes 512
  - name: SSD
    config: weedet_mm::comparison/ssd.py
    pretrained: true
    seeds: [0]
  - name: RetinaNet
    config: weedet_mm::comparison/retinanet.py
    pretrained: true
  - name: YOLOv8n
    config: weedet_mm::yolov8/yolov8n.py
  - name: RVDR-YOLOv8
    config: weedet_mm::rvdr/rvdr.py
  - name: YOLOv8-MBM
    config: weedet_mm::mbm/mbm.py
  - name: Sprig
    config: weedet_mm::sprig/sprig.py
