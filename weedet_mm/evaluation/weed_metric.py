"""`compute_metrics` as an MMEngine metric, for validation during training."""

from collections.abc import Sequence
from typing import Any

from mmengine.evaluator import BaseMetric

from weedet_mm.datasets.weed_dataset import WeedDataset
from weedet_mm.evaluation.coco_results import merge_tile_detections
from weedet_mm.evaluation.metrics import METRIC_NAMES, compute_metrics
from weedet_mm.registry import METRICS
from weedet_mm.runtime.detections import Detections


@METRICS.register_module()
class WeedMetric(BaseMetric):
    """Evaluates a dataset in original image coordinates, at the score threshold of its best F1."""

    def __init__(self, dataset: WeedDataset, max_detections: int) -> None:
        # "gpu" gathers over the process group, of any backend. "cpu" needs a shared directory.
        super().__init__(collect_device="gpu", prefix="val")
        self.prefix = None  # set late, since the base class warns of a missing one
        self.dataset, self.max_detections = dataset, max_detections

    def process(self, data_batch: Any, data_samples: Sequence[dict]) -> None:
        for sample in data_samples:
            detections = Detections.from_instances(sample["pred_instances"])
            self.results.append((sample["img_id"], detections))

    def compute_metrics(self, results: list[tuple[int, Detections]]) -> dict[str, float]:
        by_index, dataset = dict(results), self.dataset
        tile_detections = [by_index[index] for index in range(len(dataset))]
        detections = merge_tile_detections(dataset.samples, tile_detections)
        classes = dataset.metainfo["classes"]
        metrics = compute_metrics(dataset.images, detections, classes, None, self.max_detections)
        # The training loop ranks epochs by these, so they are never None.
        return {key: metrics[key] or 0.0 for key in (*METRIC_NAMES, "confidence")}
