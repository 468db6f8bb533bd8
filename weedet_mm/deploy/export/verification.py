"""Verifying that an export's outputs match its checkpoint's at every anchor point."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from weedet_mm.deploy.export.box_decoders import PADDING_SCORE
from weedet_mm.errors import UserError
from weedet_mm.models.dense_heads.yolov8_head import flatten_levels
from weedet_mm.runtime import Detector
from weedet_mm.runtime.backends import Outputs

TOLERANCES = np.array([0.001, 0.1])  # in a score, and in pixels of the network's input
ROUNDING_ALLOWANCE = 20
MAX_CANDIDATES = 200


def verify_export(model: Any, detector: Detector, images: Sequence[np.ndarray]) -> list[float]:
    """Return the maximum score and box errors before NMS. Raise if they exceed the tolerances."""
    expected = [_run_checkpoint(model, image) for image in images]
    pairs = list(zip(images, expected, strict=True))
    errors = np.max([error for pair in pairs for error in _iter_errors(detector, *pair)], axis=0)
    if not (errors <= TOLERANCES).all():
        # A barely trained model can magnify float32's rounding beyond the tolerance by itself.
        float64_model = copy.deepcopy(model).double()
        references = [_run_checkpoint(float64_model, image) for image in images]
        rounding = np.max(list(map(_compute_max_errors, references, expected, strict=True)), axis=0)
        if not (errors <= TOLERANCES + ROUNDING_ALLOWANCE * rounding).all():
            raise UserError(
                f"The export disagrees with its checkpoint by up to {errors[0]:.2g} in scores and "
                f"{errors[1]:.2g} px in boxes, so nothing was written. Some part of the model "
                f"does not convert to {detector.bundle.format}."
            )
    return errors.tolist()


def _iter_errors(detector: Detector, image: np.ndarray, expected: Outputs) -> Iterator[list[float]]:
    """Yield the errors at every anchor point, then at a threshold that keeps only a few."""

    def run_export(threshold: float) -> Outputs:
        boxes, scores = detector.network(image, threshold)
        keep = scores.max(axis=1) > threshold
        return boxes[keep], scores[keep]

    all_outputs = run_export(PADDING_SCORE)
    yield _compute_max_errors(expected, all_outputs)
    scores = all_outputs[1].max(axis=1)
    if len(scores) == len(expected[1]):
        top_scores = np.sort(scores)[-MAX_CANDIDATES:]
        index = np.diff(top_scores).argmax()  # the largest step, so that no score is borderline
        threshold = float(top_scores[index : index + 2].mean())
        keep = scores > threshold
        yield _compute_max_errors((expected[0][keep], expected[1][keep]), run_export(threshold))


@torch.no_grad()
def _run_checkpoint(model: Any, image: np.ndarray) -> Outputs:
    """Return the outputs of the model's original preprocessor, layers and box decoding."""
    tensor, head = torch.from_numpy(image).permute(2, 0, 1), model.bbox_head
    inputs = model.data_preprocessor(dict(inputs=[tensor]))["inputs"]
    logits, distances = model(inputs.to(next(model.parameters()).dtype))
    sizes = [level.shape[2:] for level in logits]
    priors = torch.cat(head.prior_generator.grid_priors(sizes, device="cpu", with_stride=True))
    boxes = head.decode(flatten_levels(distances)[0], priors)
    return boxes.numpy(), flatten_levels(logits)[0].sigmoid().numpy()


def _compute_max_errors(expected: Outputs, actual: Outputs) -> list[float]:
    if actual[1].shape != expected[1].shape:
        return [np.inf, np.inf]
    return [float(abs(actual[index] - expected[index]).max(initial=0)) for index in (1, 0)]
