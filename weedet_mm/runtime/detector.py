"""The detector that runs an exported bundle."""

import os
from threading import Lock

import numpy as np

from weedet_mm.errors import UserError
from weedet_mm.runtime.backends import BackendOptions, load_network
from weedet_mm.runtime.base_detector import BaseDetector
from weedet_mm.runtime.bundle import load_bundle
from weedet_mm.runtime.detections import Detections
from weedet_mm.weights import locate_model


class Detector(BaseDetector):
    """Runs a bundle: `Detector("rvdr_openvino")("image.jpg").boxes`. Labels index `classes`.

    Args:
        bundle: A directory from `weedet export`, or "sprig" for the shipped model.
        threshold: The score threshold. By default, the bundle's.
        tile: The tile size in original pixels. By default, the bundle's; 0 disables tiling.
        max_detections: The maximum number of boxes per image or tile. By default, unlimited.
        provider: "cpu", or for an ONNX bundle "cuda" or "tensorrt".
        threads: The backend's thread count. By default, the backend chooses.
        precision: "auto" lets the backend use 16-bit floats where the CPU has them; or "float32".
            The attribute `inference_precision` names the result.
        class_agnostic: Where boxes of several classes cover one plant, keep the highest-scoring.
    """

    def __init__(
        self,
        bundle: str | os.PathLike,
        threshold: float | None = None,
        tile: int | None = None,
        max_detections: int | None = None,
        provider: str = "cpu",
        threads: int | None = None,
        precision: str = "auto",
        class_agnostic: bool = True,
    ) -> None:
        self.directory = locate_model(bundle)
        self.bundle, contents = load_bundle(self.directory)
        meta = self.bundle
        threshold = meta.threshold if threshold is None else threshold
        size, tile = (meta.width, meta.height), meta.tile if tile is None else tile
        iou = meta.nms_iou if class_agnostic else None
        super().__init__(meta.classes, meta.roles, size, tile, threshold, iou, meta.image_size)
        self.max_detections, self._lock = max_detections, Lock()
        options = BackendOptions(provider, threads, precision)
        try:
            self.network, self.inference_precision = load_network(meta.format, contents, options)
            # This also warms up the backend before the first image.
            scores = self.infer(np.zeros((meta.height, meta.width, 3), np.uint8))[1]
            if scores.shape[1] != len(meta.classes):
                raise ValueError(f"it has {scores.shape[1]} classes, expected {len(meta.classes)}")
        except (UserError, MemoryError):
            raise
        except Exception as error:  # each backend has different exception types
            cause = " ".join(str(error).split())
            raise UserError(f"The network in {self.directory} does not run: {cause}") from error

    def infer(self, input_image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        with self._lock:  # an OpenVINO request serves one thread at a time
            return self.network(input_image, self.threshold)

    def select_detections(self, outputs: tuple[np.ndarray, np.ndarray]) -> Detections:
        boxes, scores = outputs
        max_scores = scores.max(axis=1)
        keep = np.flatnonzero(max_scores > self.threshold)
        candidates = Detections(boxes[keep].astype(float), max_scores[keep], scores[keep].argmax(1))
        detections = self.suppress_other_classes(candidates.apply_nms(self.bundle.nms_iou))
        return detections[: self.max_detections]
