"""The detections in one image, and box arithmetic."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np


@dataclass(frozen=True)
class Detections:
    """The boxes, scores and labels of one image, with one row per detection."""

    boxes: np.ndarray  # (n, 4): x1, y1, x2, y2 in the original image's pixels
    scores: np.ndarray  # (n,)
    labels: np.ndarray  # (n,): indices into the model's classes

    @classmethod
    def from_instances(cls, instances: Any) -> Detections:
        """Convert a `DetDataSample`'s `pred_instances`."""
        keys = ("bboxes", "scores", "labels")
        boxes, scores, labels = (instances[key].detach().cpu() for key in keys)
        return cls(boxes.double().numpy(), scores.double().numpy(), labels.long().numpy())

    @classmethod
    def concatenate(cls, parts: Sequence[Detections]) -> Detections:
        """Join the rows of `parts`, in order."""
        columns = zip(*((part.boxes, part.scores, part.labels) for part in parts), strict=True)
        return cls(*map(np.concatenate, columns))

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, index: np.ndarray | slice) -> Detections:
        return Detections(self.boxes[index], self.scores[index], self.labels[index])

    def select_best_per_class(self, count: int) -> Detections:
        """Keep the `count` highest-scoring detections of each class, sorted by label."""
        order = np.lexsort((-self.scores, self.labels))
        labels = self.labels[order]
        return self[order[np.arange(len(order)) - np.searchsorted(labels, labels) < count]]

    def apply_nms(self, iou_threshold: float, class_agnostic: bool = False) -> Detections:
        """Apply NMS within each class, or across classes if `class_agnostic`. Sorts by score."""
        boxes: Any = convert_to_xywh(self.boxes)
        groups = np.zeros_like(self.labels) if class_agnostic else self.labels
        keep_indices = cv2.dnn.NMSBoxesBatched(boxes, self.scores, groups, 0, iou_threshold)  # type: ignore[arg-type]
        return self[np.asarray(keep_indices, int)]


def convert_to_xywh(boxes: np.ndarray) -> np.ndarray:
    """Convert (n, 4) xyxy boxes to COCO's x, y, width and height."""
    return np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]])


def compute_box_areas(boxes: np.ndarray) -> np.ndarray:
    """Return the (n,) areas of (n, 4) xyxy boxes."""
    return (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)


def compute_box_ious(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the (n, m) IoU matrix of (n, 4) and (m, 4) xyxy boxes."""
    top_left = np.maximum(first[:, None, :2], second[:, :2])
    overlap = (np.minimum(first[:, None, 2:], second[:, 2:]) - top_left).clip(min=0).prod(axis=2)
    union = compute_box_areas(first)[:, None] + compute_box_areas(second) - overlap
    return overlap / union.clip(min=1e-9)
