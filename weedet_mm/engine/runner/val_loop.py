"""Validation that also computes the training losses on the val images."""

import copy
from collections import Counter
from typing import Any

import torch
from mmdet.structures.bbox import get_box_tensor
from mmengine.runner import ValLoop

from weedet_mm.datasets.transforms.batch_augment import Batch
from weedet_mm.datasets.transforms.formatting import pack_batch
from weedet_mm.engine.runner.loss_buffer import compute_mean_losses
from weedet_mm.registry import LOOPS


@LOOPS.register_module()
class LossValLoop(ValLoop):
    """Adds `val_loss` and its terms to the metrics. The backbone and neck run once for both."""

    def run(self) -> dict[str, Any]:
        self.sums: Counter[str] = Counter()
        metrics = super().run()
        _, losses = compute_mean_losses(self.sums)
        return metrics | {f"val_{name}": loss for name, loss in losses.items()}

    @torch.no_grad()
    def run_iter(self, idx: int, data_batch: Any) -> None:
        runner, batch = self.runner, _convert_to_training_batch(data_batch)
        runner.call_hook("before_val_iter", batch_idx=idx, data_batch=data_batch)
        preprocessor = _copy_with(runner.detector.data_preprocessor, batch_augments=None)
        data = preprocessor(pack_batch(batch, preprocessor), training=True)
        features = runner.detector.extract_feat(data["inputs"])
        detector = _copy_with(runner.detector, extract_feat=lambda inputs: features)
        _, losses = detector.parse_losses(detector(**data, mode="loss"))
        outputs = detector.val_step(data_batch)
        self.evaluator.process(data_samples=outputs, data_batch=data_batch)
        runner.call_hook("after_val_iter", batch_idx=idx, data_batch=data_batch, outputs=outputs)
        count = len(batch.images)
        self.sums.update({name: count * float(loss) for name, loss in losses.items()}, images=count)


def _copy_with(module: torch.nn.Module, **attributes: Any) -> Any:
    """Return a shallow copy of `module`, which shares its weights, with other `attributes`."""
    module = copy.copy(module)
    vars(module).update(attributes)
    return module


def _convert_to_training_batch(data_batch: dict[str, Any]) -> Batch:
    rows = []
    for index, sample in enumerate(data_batch["data_samples"]):
        boxes, labels = get_box_tensor(sample.gt_instances.bboxes), sample.gt_instances.labels
        rows.append(torch.column_stack([torch.full_like(labels, index), labels, boxes]))
    return Batch(torch.stack(data_batch["inputs"]).float(), torch.cat(rows))
