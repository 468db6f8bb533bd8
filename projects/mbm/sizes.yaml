# The paper's choice among YOLOv8's sizes.
# Name your own photos with --data.
title: YOLOv8 n to x
data: data/wheat_artemisia
size: 640
epochs: 300
batch: 32
seeds: [0, 1, 2]
baseline: YOLOv8s
models:
  - name: YOLOv8n
    config: weedet_mm::yolov8/yolov8n.py
  - name: YOLOv8s
    config: weedet_mm::yolov8/yolov8s.py
  - name: YOLOv8m
    config: weedet_mm::yolov8/yolov8m.py
  - name: YOLOv8l
    config: weedet_mm::yolov8/yolov8l.py
  - name: YOLOv8x
    config: weedet_mm::yolov8/yolov8x.py
