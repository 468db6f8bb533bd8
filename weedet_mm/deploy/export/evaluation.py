"""Evaluating a bundle and its checkpoint, from the image files."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from mmengine import Config
from tqdm import tqdm

from weedet_mm.checkpoint.model_loader import LoadedModel
from weedet_mm.checkpoint.provenance import Provenance
from weedet_mm.config.resolver import validate_config
from weedet_mm.data.class_mapping import reorder_classes
from weedet_mm.data.structures import AnnotatedDataset
from weedet_mm.deploy.inference.checkpoint_detector import CheckpointDetector
from weedet_mm.engine.data_setup import find_leaked_images, load_test_data, validate_has_boxes
from weedet_mm.errors import UserError
from weedet_mm.evaluation.metrics import compute_max_detections, compute_metrics
from weedet_mm.evaluation.operating_point import OperatingCurves
from weedet_mm.evaluation.spraying import SplitDetections, evaluate_spraying
from weedet_mm.runtime import Detector
from weedet_mm.runtime.base_detector import BaseDetector
from weedet_mm.runtime.bundle import Bundle
from weedet_mm.runtime.detections import Detections

SCORE_THRESHOLD = 0.001
AP_KEYS = ("mAP50", "mAP50_95")
OPERATING_POINT_KEYS = ("precision", "recall", "f1", "confidence", "false_positives")


def load_evaluation_data(
    loaded: LoadedModel, data: str, read_settings: Mapping[str, Any]
) -> tuple[AnnotatedDataset, dict[str, list[str]]]:
    """Read `data` as the checkpoint's run did, and name its leaked val and test images by split."""
    provenance = Provenance.load(loaded.path, loaded.meta)
    cfg = validate_config(Config(loaded.meta["settings"] | dict(read_settings, data=data)))
    dataset = load_test_data(cfg, provenance).annotations
    dataset = reorder_classes(dataset, loaded.classes, str(loaded.path))
    validate_has_boxes(dataset, "val")
    leaked_names = {}
    for split in dict.fromkeys([_select_split(dataset), "val"]):
        paths = find_leaked_images(provenance, dataset, split)
        leaked_names[split] = [image.name for image in dataset.split(split) if image.path in paths]
    return dataset, leaked_names


def _select_split(dataset: AnnotatedDataset) -> str:
    return "test" if dataset.splits.get("test") else "val"


def evaluate_bundle(
    directory: Path, loaded: LoadedModel, dataset: AnnotatedDataset, max_crop_hits: float | None
) -> Bundle:
    """Return the bundle in `directory` with a threshold chosen on val, and its scores there.

    The threshold is the one that meets `max_crop_hits`, or with None the peak of F1. AP is computed
    after per-class NMS, as in `weedet test`. All else describes the output at that threshold.
    """
    split, max_detections = _select_split(dataset), compute_max_detections(dataset.images)
    options: dict[str, Any] = dict(
        threshold=SCORE_THRESHOLD,
        max_detections=loaded.model.test_cfg.max_per_img,
        class_agnostic=False,
    )
    detector = Detector(directory, **options)
    bundle, splits = detector.bundle, list(dict.fromkeys([split, "val"]))
    checkpoint_detector = CheckpointDetector(loaded, size=(bundle.width, bundle.height), **options)
    candidates = {name: _run_detector(detector, dataset, name) for name in splits}
    checkpoint_scores, bundle_scores = (
        compute_metrics(*detections, bundle.classes, None, max_detections)
        for detections in (_run_detector(checkpoint_detector, dataset, split), candidates[split])
    )

    # OpenWeedLocator loads an NCNN bundle through Ultralytics, whose NMS is per class. That keeps
    # every box that `Detector` does, so a cap that holds for it holds for both.
    nms_iou = None if bundle.format == "ncnn" else bundle.nms_iou
    roles = {name: bundle.roles.get(name) for name in bundle.classes}
    threshold = OperatingCurves(*candidates["val"], len(roles)).find_best_confidence()
    if max_crop_hits is not None:
        on_val = evaluate_spraying(
            candidates["val"], candidates["val"], roles, max_crop_hits, threshold, nms_iou
        )
        threshold = _get_spraying_threshold(on_val)
    while True:
        outputs = _compute_outputs(detector, dataset, candidates, threshold, nms_iou)
        spraying = evaluate_spraying(outputs[split], outputs["val"], roles, None, threshold, None)
        if not spraying or max_crop_hits is None or spraying["val_crop_hit_bound"] <= max_crop_hits:
            break
        threshold = round(threshold + 0.01, 2)  # merged tiles may hit more than the curves showed

    inference_precision = detector.inference_precision
    conditions = dict(
        class_agnostic_nms=nms_iou is not None, inference_precision=inference_precision
    )
    output_scores = compute_metrics(*outputs[split], bundle.classes, threshold, max_detections)
    scores = dict(
        **{key: bundle_scores[key] for key in AP_KEYS},
        **{key: output_scores[key] for key in OPERATING_POINT_KEYS},
        **conditions,
        split=split,
        checkpoint={key: checkpoint_scores[key] for key in AP_KEYS},
    )
    if spraying:
        del spraying["curves"], spraying["val_curves"]
        spraying |= dict(conditions, max_crop_hits=max_crop_hits)
    return replace(bundle, threshold=threshold, scores=scores, spraying=spraying)


def _run_detector(detector: BaseDetector, dataset: AnnotatedDataset, split: str) -> SplitDetections:
    images = dataset.split(split)
    detections = detector.stream([image.path for image in images])
    return images, list(
        tqdm(detections, split, len(images), leave=False, unit="image", disable=None)
    )


def _compute_outputs(
    detector: Detector,
    dataset: AnnotatedDataset,
    candidates: Mapping[str, SplitDetections],
    threshold: float,
    nms_iou: float | None,
) -> dict[str, SplitDetections]:
    """Return, by split, what the bundle outputs at `threshold`, given `detector`'s `candidates`."""
    max_detections = detector.max_detections
    is_truncated = any(
        len(detections) == max_detections and detections.scores.min() > threshold
        for _, split_detections in candidates.values()
        for detections in split_detections
    )
    if detector.tile or is_truncated:  # how tiles merge depends on the threshold
        deployed = Detector(detector.directory, threshold, class_agnostic=nms_iou is not None)
        return {split: _run_detector(deployed, dataset, split) for split in candidates}

    def select(detections: Detections) -> Detections:
        detections = detections[detections.scores.astype(np.float32) > threshold]
        return detections if nms_iou is None else detections.apply_nms(nms_iou, class_agnostic=True)

    return {
        split: (images, [select(detections) for detections in split_detections])
        for split, (images, split_detections) in candidates.items()
    }


def _get_spraying_threshold(spraying: dict[str, Any] | None) -> float:
    """Return the threshold that meets the cap on val, or raise with the reason that none does."""
    if spraying is None:
        raise UserError("--max-crop-hits needs a class with the role of weed. Use --roles.")
    plant_count = spraying["val_crop_plants"]
    if shortfall := spraying["too_few_crop_plants"]:
        level, required_count = spraying["confidence_level"], shortfall["required_crop_plants"]
        raise UserError(
            f"Val has {plant_count} crop plants, too few to show --max-crop-hits "
            f"{100 * shortfall['max_crop_hits']:g}% with {level:.0%} confidence. "
            + (
                f"That needs at least {required_count}: label more val images, or raise the cap."
                if required_count
                else "No sample can: raise the cap."
            )
        )
    if spraying["max_crop_hits"] is None:
        missing_role = "weed" if plant_count else "crop"
        raise UserError(
            f"--max-crop-hits needs crop and weed boxes in val, and no val box has the role of "
            f"{missing_role}. Check --roles, or label more val images."
        )
    if spraying["threshold"] is None:
        raise UserError(
            f"No threshold hits a val weed while the upper confidence bound on hits to val's "
            f"{plant_count} crop plants is within --max-crop-hits. Raise it, label more val "
            "images, or train more."
        )
    return spraying["threshold"]
