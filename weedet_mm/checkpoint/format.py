"""The checkpoint format: tensors and plain data, so that loading one runs no code."""

import io
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import torch
from mmengine import Config
from torch import Tensor, nn

from weedet_mm.errors import UserError
from weedet_mm.torch_private import tree_leaves, tree_map_only
from weedet_mm.utils.fileio import atomic_open
from weedet_mm.utils.records import validate_record
from weedet_mm.utils.versioning import VERSION_1_ENCODING, StoredFormat
from weedet_mm.weights import locate_model

BEST_CHECKPOINT, LAST_CHECKPOINT = "best.pth", "last.pth"


class DatasetMeta(TypedDict):
    classes: list[str]
    roles: list[str | None]  # "crop", "weed" or None, per class


class CheckpointMeta(TypedDict):
    """A checkpoint's `meta`. It also has the other columns of its epoch's row of `history.csv`."""

    weedet_version: str
    dataset_meta: DatasetMeta
    settings: dict[str, Any]  # the resolved config
    data_digest: str
    images: dict[str, Any]  # see `SplitRecord.to_dict`
    epoch: int
    photos_seen: int
    processes: NotRequired[int]
    image_size: NotRequired[int]  # the training images' median longest side, in pixels
    confidence: NotRequired[float]  # absent if the epoch was not validated


class Checkpoint(TypedDict):
    """The content of `best.pth`. The optional keys are the state that `last.pth` adds."""

    meta: CheckpointMeta
    state_dict: dict[str, Any]  # the EMA weights
    photo_digests: NotRequired[dict[str, int]]
    optimizer: NotRequired[Any]
    param_schedulers: NotRequired[list[Any]]
    loop: NotRequired[dict[str, Any]]


def _migrate_version_1(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Version 1 names the automatically held-out images, and in `last.pth` train's and val's."""
    meta = dict(checkpoint["meta"])
    names: dict[str, list[str]] = {}
    for key in checkpoint.get("photo_digests", ()):
        split, _, name = key.partition(" photo ")
        names.setdefault(split, []).append(name)
    names |= meta.pop("held_out")
    splits = {split: [[name] for name in split_names] for split, split_names in names.items()}
    meta["images"] = dict(root=meta["settings"]["data"] or "", splits=splits)
    meta["settings"] = meta["settings"] | dict(encoding=VERSION_1_ENCODING)
    return checkpoint | dict(meta=meta)


CHECKPOINT_FORMAT = StoredFormat((_migrate_version_1,), version_key="weedet_format")


def convert_to_builtin(cfg: Config) -> dict[str, Any]:
    """Return `cfg` as JSON would store it, with lists for tuples."""
    return json.loads(json.dumps(cfg.to_dict(), default=str))


def save_checkpoint(path: Path, contents: Mapping[str, Any]) -> None:
    """Replace `path` atomically, with every tensor on the CPU."""
    # Through memory, so that a full disk is an OSError and not an error inside torch's writer.
    buffer = io.BytesIO()
    # One synchronization for all the copies: on a shared GPU, each waits for the other runs.
    on_cpu = tree_map_only(Tensor, lambda tensor: tensor.to("cpu", non_blocking=True), contents)
    for gpu in {leaf.device for leaf in tree_leaves(contents) if getattr(leaf, "is_cuda", False)}:
        torch.cuda.synchronize(gpu)
    torch.save(CHECKPOINT_FORMAT.add_version(on_cpu), buffer)
    with atomic_open(path, "wb", durable=True) as file:
        file.write(buffer.getbuffer())


def locate_checkpoint(name: str | Path) -> Path:
    """Return the file `name`, or the best checkpoint of that run directory or shipped model."""
    path = locate_model(name)
    return path / BEST_CHECKPOINT if path.is_dir() else path


def load_checkpoint(path: Path) -> Checkpoint:
    """Load tensors onto the CPU, and migrate and validate the rest."""
    if not path.is_file():
        raise UserError(f"{path}: no such checkpoint.")
    try:
        contents = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # which one depends on where the file is damaged
        raise UserError(
            f"{path} is damaged, or is not a weedet_mm checkpoint. "
            "Only files of tensors and plain data are loaded."
        ) from error
    if not isinstance(contents, dict) or "weedet_format" not in contents:
        raise UserError(f"{path} is not a weedet_mm checkpoint.")
    return validate_record(CHECKPOINT_FORMAT.migrate(contents, path), Checkpoint, path)


def load_weights(model: nn.Module, weights: dict[str, Tensor], path: Path) -> None:
    """Load all of the weights, or raise. MMEngine would only warn of those that do not fit."""
    expected = model.state_dict()
    mismatches = sorted(expected.keys() ^ weights.keys()) + [
        name for name in expected if name in weights and expected[name].shape != weights[name].shape
    ]
    if mismatches:
        raise UserError(
            f"{path} does not fit this config's model: {len(mismatches)} tensors differ, such as "
            f"{mismatches[0]}. Use the config.py of the run that made it."
        )
    model.load_state_dict(weights)
