"""MMYOLO's data preprocessor, for a head that reads the ground-truth boxes on the CPU."""

from typing import Any

from mmyolo.models import YOLOv5DetDataPreprocessor

from weedet_mm.registry import MODELS


@MODELS.register_module()
class HostBoxesPreprocessor(YOLOv5DetDataPreprocessor):
    """Also returns the CPU training boxes as `host_boxes`, to avoid a device synchronization."""

    def forward(self, data: dict[str, Any], training: bool = False) -> dict[str, Any]:
        """Normalize a batch. `host_boxes` is (n, 6): image index, label, x1, y1, x2, y2."""
        batch = super().forward(data, training)
        if training and self.batch_augments is None:  # batch augmentations may move the boxes
            batch["data_samples"]["host_boxes"] = data["data_samples"]["bboxes_labels"]
        return batch
