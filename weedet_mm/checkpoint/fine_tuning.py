"""Starting from another run's weights, which may know other classes."""

import copy
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from mmengine import Config
from torch import Tensor, nn

from weedet_mm.checkpoint.format import load_checkpoint, load_weights
from weedet_mm.config.resolver import resolve_model
from weedet_mm.data.class_mapping import find_class_name
from weedet_mm.data.structures import AnnotatedDataset
from weedet_mm.errors import UserError
from weedet_mm.registry import MODELS

YOLO_BOX_OUTPUTS = 5  # the box and the object score, which precede an anchor's class scores

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ClassLayout:
    """The position of the classes in a tensor.

    Args:
        dim: The dimension whose size depends on the number of classes.
        group_count: The outputs per class: one for each anchor, or a box's four offsets.
        shared_count: The outputs per group that belong to no class, such as the background's.
        is_class_major: Whether each class's outputs are adjacent, instead of each group's.
    """

    dim: int
    group_count: int
    shared_count: int
    is_class_major: bool

    def compute_size(self, class_count: int) -> int:
        return self.group_count * (class_count + self.shared_count)

    def split(self, tensor: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return views of the outputs before, of and after the classes, each (n, groups, ...)."""
        outputs = tensor.movedim(self.dim, 0)
        if self.is_class_major:
            outputs = outputs.unflatten(0, (-1, self.group_count))
        else:
            outputs = outputs.unflatten(0, (self.group_count, -1)).transpose(0, 1)
        start = YOLO_BOX_OUTPUTS if self.shared_count >= YOLO_BOX_OUTPUTS else 0
        stop = start + len(outputs) - self.shared_count
        return outputs[:start], outputs[start:stop], outputs[stop:]


def load_starting_weights(
    model: nn.Module, cfg: Config, path: Path, dataset: AnnotatedDataset
) -> None:
    """Load the checkpoint at `path` into `model`, which was built from `cfg`.

    A class takes the outputs of the checkpoint's class with its name, or else with its role's
    name, or else keeps its initial weights.
    """
    checkpoint, classes = load_checkpoint(path), dataset.classes
    weights = checkpoint["state_dict"]
    checkpoint_classes = list(checkpoint["meta"]["dataset_meta"]["classes"])
    source_indices = [
        _get_source_index(name, dataset.roles.get(name), checkpoint_classes) for name in classes
    ]
    if source_indices != list(range(len(checkpoint_classes))):
        layouts = _compute_class_layouts(cfg)
        for name, initial in model.state_dict().items():
            if name not in weights:
                continue
            saved, layout = weights[name], layouts.get(name)
            if layout and _has_layout(saved, initial, layout, len(checkpoint_classes)):
                weights[name] = _copy_classes(saved, initial, layout, source_indices)
            elif "_head." in name and len(classes) != len(checkpoint_classes):
                # YOLOv8's hidden layers are at least as wide as the class list.
                weights[name] = saved if saved.shape == initial.shape else initial
    load_weights(model, weights, path)
    validate_class_coverage(dataset, checkpoint_classes, path)


def validate_class_coverage(
    dataset: AnnotatedDataset, checkpoint_classes: Sequence[str], path: Path
) -> None:
    """Raise if training would unlearn a class that the model would still claim to detect."""
    source_indices, unlearned_classes = set(), []
    box_counts = dataset.count_boxes(dataset.split("train"))
    for name, box_count in zip(dataset.classes, box_counts, strict=True):
        role = dataset.roles.get(name)
        source_indices.add(index := _get_source_index(name, role, checkpoint_classes))
        is_inherited = find_class_name(name, checkpoint_classes) or (
            role == "crop" and index is not None
        )
        if is_inherited and not box_count:
            unlearned_classes.append(name)
    if unlearned_classes:
        remaining = [name for name in dataset.classes if name not in unlearned_classes]
        raise UserError(
            f"{path} detects {', '.join(unlearned_classes)}, and the train split of {dataset.root} "
            "has no such box. Fine-tuning would unlearn them, and could give those plants another "
            f"class. Add labelled images of them, or set classes={remaining} to leave them out."
        )
    if dropped := [name for i, name in enumerate(checkpoint_classes) if i not in source_indices]:
        logger.warning(
            f"No class of the data starts from {', '.join(dropped)} in {path}. The new model may "
            f"report such plants as one of: {', '.join(dataset.classes)}."
        )


def _get_source_index(name: str, role: str | None, checkpoint_classes: Sequence[str]) -> int | None:
    """Return the index of the class called `name`, or else of the one called `role`."""
    match = find_class_name(name, checkpoint_classes) or (
        role and find_class_name(role, checkpoint_classes)
    )
    return checkpoint_classes.index(match) if match else None


def _compute_class_layouts(cfg: Config) -> dict[str, ClassLayout]:
    """Find the tensors that hold classes, by building the model for two classes and for three."""

    def compute_shapes(class_count: int) -> Mapping[str, Any]:
        model_cfg = copy.deepcopy(cfg.model)
        resolve_model(model_cfg, class_count, cfg.size)
        with torch.random.fork_rng(devices=[]):
            state = MODELS.build(model_cfg).state_dict()
        return {name: tensor.shape for name, tensor in state.items()}

    layouts, shapes_for_three = {}, compute_shapes(3)
    for name, shape in compute_shapes(2).items():
        for dim, size in enumerate(shape):
            if group_count := shapes_for_three[name][dim] - size:
                shared_count = size // group_count - 2
                layouts[name] = ClassLayout(dim, group_count, shared_count, ".fc_reg." in name)
    return layouts


def _has_layout(saved: Tensor, initial: Tensor, layout: ClassLayout, class_count: int) -> bool:
    """Whether `saved` has `initial`'s shape, but for `class_count` classes."""
    expected_shape = list(initial.shape)
    expected_shape[layout.dim] = layout.compute_size(class_count)
    return list(saved.shape) == expected_shape


def _copy_classes(
    saved: Tensor, initial: Tensor, layout: ClassLayout, source_indices: Sequence[int | None]
) -> Tensor:
    """Return `initial` with `saved`'s shared outputs, and each class's from its source index."""
    result = initial.cpu().clone()
    leading, classes, trailing = layout.split(result)
    leading[:], saved_classes, trailing[:] = layout.split(saved)
    for index, source_index in enumerate(source_indices):
        if source_index is not None:
            classes[index] = saved_classes[source_index]
    return result
