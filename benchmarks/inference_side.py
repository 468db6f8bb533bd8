"""A worker of `inference.py`: reads one JSON job per line, and prints one JSON result for each.

The `ultralytics` and `sahi` workers do not import weedet_mm, so they can use another environment.
"""

import json
import os
import sys
from functools import lru_cache
from pathlib import Path

import numpy as np
from measure import time_call

os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="false", YOLO_VERBOSE="false")
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None


def load_weedet(job: dict) -> tuple:
    """Return functions that detect in one image, and in a stream of them."""
    from weedet_mm.runtime import Detector

    options = dict(precision=job["precision"], tile=job.get("tile"), max_detections=300)
    detector = Detector(job["model"], job["threshold"], **options)

    def to_rows(detections) -> list:
        return list(zip(detections.boxes, detections.scores, detections.labels, strict=True))

    return lambda path: to_rows(detector(path)), lambda paths: map(to_rows, detector.stream(paths))


def load_ultralytics(job: dict) -> tuple:
    from unittest.mock import patch

    import openvino
    from ultralytics import YOLO

    compile_model = openvino.Core.compile_model
    hint = dict(INFERENCE_PRECISION_HINT="f32") if job["precision"] == "float32" else {}

    def compile_with_hint(core, model, device_name, config):
        return compile_model(core, model, device_name, config | hint)

    model = YOLO(job["model"], task="detect")
    options = dict(conf=job["threshold"], iou=0.7, verbose=False)
    with patch.object(openvino.Core, "compile_model", compile_with_hint):  # YOLO has no such option
        model.predict(np.zeros((64, 64, 3), np.uint8), **options)
    return (
        lambda image: model.predict(image, **options)[0].boxes,
        lambda images: (
            result.boxes for result in model.predict(Path(images[0]).parent, stream=True, **options)
        ),
    )


def load_sahi(job: dict) -> tuple:
    from sahi import AutoDetectionModel
    from sahi.predict import get_sliced_prediction
    from ultralytics import YOLO

    model = AutoDetectionModel.from_pretrained(
        "ultralytics",
        model=YOLO(job["model"], task="detect"),
        confidence_threshold=job["threshold"],
        device="cpu",
    )

    def detect(image: str) -> list:
        slices = dict(slice_height=job["tile"], slice_width=job["tile"], verbose=0)
        result = get_sliced_prediction(image, model, **slices, **job["options"])
        detections = result.object_prediction_list
        return [(item.bbox.to_xyxy(), item.score.value, item.category.id) for item in detections]

    return detect, None


def export_baseline(job: dict) -> dict:
    from ultralytics import YOLO

    return dict(path=str(YOLO(job["weights"]).export(format=job["format"], imgsz=job["size"])))


@lru_cache(1)
def load_detector(name: str, job: str) -> tuple:
    loaders = dict(weedet_mm=load_weedet, ultralytics=load_ultralytics, sahi=load_sahi)
    return loaders[name](json.loads(job))


def run_job(name: str, job: dict) -> dict:
    """Export the weights that `job` names, or else time its model on its images."""
    if "weights" in job:
        return export_baseline(job)
    images, as_stream = job.pop("images"), job.pop("stream", False)
    return_detections = job.pop("return_detections", False)
    detect, stream = load_detector(name, json.dumps(job))
    detect(images[-1])  # warms up the backend's threads
    if as_stream:
        total_ms, count = time_call(lambda: sum(1 for _ in stream(images)))
        return dict(ms=[total_ms / count])
    ms, detections = zip(*(time_call(detect, image) for image in images), strict=True)
    if return_detections:
        tables = [
            [[*map(float, box), float(score), int(label)] for box, score, label in rows]
            for rows in detections
        ]
        return dict(detections=tables)
    return dict(ms=ms, boxes=list(map(len, detections)))


if __name__ == "__main__":
    for line in sys.stdin:
        print("RESULT", json.dumps(run_job(sys.argv[1], json.loads(line))), flush=True)
