"""Packing an augmented batch into the format that a model's data preprocessor expects."""

from typing import Any

from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData
from mmyolo.models import YOLOv5DetDataPreprocessor
from torch import nn

from weedet_mm.datasets.transforms.batch_augment import Batch


def pack_batch(batch: Batch, preprocessor: nn.Module) -> dict[str, Any]:
    """Return one box tensor for MMYOLO's `preprocessor`, else one `DetDataSample` per image."""
    if isinstance(preprocessor, YOLOv5DetDataPreprocessor):
        return dict(inputs=batch.images, data_samples=dict(bboxes_labels=batch.boxes))
    shape = tuple(batch.images.shape[2:])
    samples = []
    for index in range(len(batch.images)):
        rows = batch.boxes[batch.boxes[:, 0] == index]
        sample = DetDataSample(metainfo=dict(img_shape=shape, ori_shape=shape, scale_factor=(1, 1)))
        sample.gt_instances = InstanceData(bboxes=rows[:, 2:], labels=rows[:, 1].long())
        samples.append(sample)
    return dict(inputs=batch.images, data_samples=samples)
