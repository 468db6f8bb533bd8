# The paper's comparison with other detectors.
# Name your own photos with --data.
title: YOLOv8-MBM against other detectors
data: data/wheat_artemisia
size: 640
epochs: 300
batch: 32
seeds: [0, 1, 2]
baseline: YOLOv8-MBM
models:
  - name: Faster R-CNN
    config: weedet_mm::comparison/faster_rcnn.py
  - name: YOLOv3
    config: weedet_mm::comparison/yolov3.py
  - name: YOLOv4-tiny
    config: weedet_mm::comparison/yolov4_tiny.py
  - name: YOLOv5s
    config: weedet_mm::comparison/yolov5s.py
  - name: YOLOv7-l
    config: weedet_mm::comparison/yolov7_l.py
  - name: YOLOv9-E
    config: weedet_mm::comparison/yolov9_e.py
  - name: YOLOv8-MBM
    config: weedet_mm::mbm/mbm.py
