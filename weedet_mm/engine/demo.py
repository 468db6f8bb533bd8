"""`weedet demo`: training, testing and a figure of detections, on a generated field."""

import json
import logging
from pathlib import Path
from typing import Any

import numpy as np

from weedet_mm.checkpoint.format import BEST_CHECKPOINT
from weedet_mm.data.synthetic import CLASSES, IMAGE_SIZE, generate_field, is_generated_field
from weedet_mm.engine.testing import evaluate
from weedet_mm.engine.training import train
from weedet_mm.engine.work_dir import CONFIG_NAME, PREDICTIONS_NAME, validate_work_dir
from weedet_mm.errors import UserError
from weedet_mm.evaluation.records import Metrics
from weedet_mm.runtime.drawing import draw_boxes, encode_contact_sheet
from weedet_mm.runtime.images import load_image
from weedet_mm.utils.fileio import atomic_open, find_unused_path

EPOCHS, BATCH = 14, 8
FIGURE_NAME, FIGURE_IMAGE_COUNT, FIGURE_SCALE = "detections.jpg", 6, 2

logger = logging.getLogger(__name__)


def run_demo(work_dir: Path | None = None, overwrite: bool = False) -> Metrics:
    """Train and test RVDR-YOLOv8. By default each demo gets a new directory under `work_dirs`."""
    work_dir = work_dir or find_unused_path(Path("work_dirs/demo"))
    validate_work_dir(work_dir, resume=False, overwrite=overwrite)
    for path in (work_dir / "field", work_dir / FIGURE_NAME):
        if path.exists() and not is_generated_field(work_dir / "field"):
            raise UserError(f"The demo would write to {path}. Choose another --work-dir.")
    logger.info("These images are generated, so the metrics say nothing about real fields.")
    field = generate_field(work_dir / "field")
    settings = dict(
        data=str(field), size=IMAGE_SIZE, epochs=EPOCHS, batch=BATCH, work_dir=str(work_dir)
    )
    train("weedet_mm::rvdr/rvdr.py", settings, overwrite=overwrite)
    metrics = evaluate(work_dir / CONFIG_NAME, work_dir / BEST_CHECKPOINT, work_dir=work_dir)
    results = json.loads((work_dir / PREDICTIONS_NAME).read_bytes())
    confident = [result for result in results if result["score"] >= metrics["confidence"]]
    paths = sorted(field.glob("images/test_*"))[:FIGURE_IMAGE_COUNT]
    with atomic_open(work_dir / FIGURE_NAME, "wb") as file:
        images = [_draw_detections(path, confident) for path in paths]
        file.write(encode_contact_sheet(images, IMAGE_SIZE * FIGURE_SCALE, columns=3))
    logger.info(f"Drew the detections on generated test images in {work_dir / FIGURE_NAME}")
    return metrics


def _draw_detections(path: Path, results: list[dict[str, Any]]) -> np.ndarray:
    image_results = [result for result in results if result["file_name"] == path.name]
    boxes = np.array([result["bbox"] for result in image_results]).reshape(-1, 4) * FIGURE_SCALE
    boxes[:, 2:] += boxes[:, :2]
    labels = [result["category_id"] - 1 for result in image_results]
    captions = [CLASSES[label] for label in labels]
    return draw_boxes(load_image(path, IMAGE_SIZE * FIGURE_SCALE)[0], boxes, labels, captions)
