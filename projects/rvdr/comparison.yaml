# The paper's comparison with other detectors.
# Name your own photos with --data.
title: RVDR-YOLOv8 against other detectors
data: data/weed25
size: 640
epochs: 300
batch: 32
seeds: [0, 1, 2]
baseline: YOLOv8n
models:
  - name: Faster R-CNN
    config: weedet_mm::comparison/faster_rcnn.py
  - name: SSD
    config: weedet_mm::comparison/ssd.py
  - name: YOLOv3
    config: weedet_mm::comparison/yolov3.py
  - name: YOLOv4-tiny
    config: weedet_mm::comparison/yolov4_tiny.py
  - name: YOLOv5nu
    config: weedet_mm::comparison/yolov5nu.py
  - name: YOLOv7-tiny
    config: weedet_mm::comparison/yolov7_tiny.py
  - name: YOLOv7-l
    config: weedet_mm::comparison/yolov7_l.py
  - name: EfficientDet-D1
    config: weedet_mm::comparison/efficientdet_d1.py
  - name: RetinaNet
    config: weedet_mm::comparison/retinanet.py
  - name: YOLOv8n
    config: weedet_mm::yolov8/yolov8n.py
  - name: RVDR-YOLOv8
    config: weedet_mm::rvdr/rvdr.py
