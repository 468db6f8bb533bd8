# Post-processing (`test_cfg`) for every model: one class per box, as in deployment.
scoring = dict(
    multi_label=False, score_thr=0.001, nms=dict(type="nms", iou_threshold=0.7), max_per_img=300
)
