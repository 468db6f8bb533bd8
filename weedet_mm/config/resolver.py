"""Validating a config's settings, and deriving the others from the dataset and the input size.

Each function returns a new config, and leaves its argument unchanged.
"""

import copy
import logging
import math
from collections.abc import Iterator, Mapping
from functools import reduce
from typing import Any

from mmengine import Config

from weedet_mm.config.derived_settings import find_derived_settings, validate_derived_settings
from weedet_mm.config.loader import wrap_config_errors
from weedet_mm.config.settings import SETTINGS, STRIDE, validate_integer
from weedet_mm.data import synthetic
from weedet_mm.data.structures import SPLITS, AnnotatedDataset
from weedet_mm.errors import UserError
from weedet_mm.evaluation.metrics import COCO_MAX_DETECTIONS, compute_max_detections

DEFAULT_SIZE = 640
REQUIRED_SETTINGS = ("epochs", "batch", "seed", "cache_gb")  # None means "off" for the others

logger = logging.getLogger(__name__)


def replace_settings(cfg: Config, **values: Any) -> Config:
    """Return a copy of `cfg` with these top-level values."""
    cfg = copy.deepcopy(cfg)
    cfg.update(values)
    return cfg


def validate_config(cfg: Config) -> Config:
    """Return `cfg` with normalized values and its final `size`. No data is read."""
    values = {}
    with wrap_config_errors(cfg.filename):
        validate_integer("val_interval", cfg.train_cfg.get("val_interval", 1))
        for name, setting in SETTINGS.items():
            section_name, _, key = (setting.key or name).rpartition(".")
            value = (cfg[section_name] if section_name else cfg).get(key)
            if setting.validate and (value is not None or name in REQUIRED_SETTINGS):
                values[name] = setting.validate(name, value)
    size = values.get("size", synthetic.IMAGE_SIZE if cfg.data is None else DEFAULT_SIZE)
    values["size"] = math.ceil(size / STRIDE) * STRIDE
    if values["size"] != size:
        logger.warning(f"size={size} is not a multiple of {STRIDE}, so {values['size']} is used.")
    return replace_settings(cfg, **{name: values[name] for name in values if name in cfg})


def resolve_config(
    cfg: Config, dataset: AnnotatedDataset, overrides: Mapping[str, Any] | None = None
) -> Config:
    """Return the validated `cfg` with every derived setting filled in. It is idempotent.

    Raises:
        UserError: If `cfg` or `overrides` give a derived setting another value.
    """
    cfg = copy.deepcopy(cfg)
    configured = find_derived_settings(cfg)
    cfg.train_cfg.augment.size = cfg.size
    _resolve_loaders(cfg, dataset)

    max_detections = cfg.get("max_detections") or compute_max_detections(dataset.images)
    cfg.val_evaluator.max_detections = max_detections
    resolve_model(cfg.model, len(dataset.classes), cfg.size)
    for section in iter_sections(cfg.model.get("test_cfg")):
        if "max_per_img" in section:
            # No packaged config has a lower limit than COCO's, so a lower one is the user's.
            limit, is_rpn = section["max_per_img"], section is cfg.model.test_cfg.get("rpn")
            if limit < min(max_detections, COCO_MAX_DETECTIONS) and not is_rpn:
                raise UserError(
                    f"max_per_img={limit} in model.test_cfg cannot take effect: "
                    f"it is raised to max_detections, which is {max_detections}. Set that too."
                )
            section["max_per_img"] = max(limit, max_detections)
    validate_derived_settings(configured)
    if (split := cfg.test_dataloader.dataset.split) != "test":
        raise UserError(f"test_dataloader.dataset.split={split} cannot take effect. Use --split.")

    for key, value in (overrides or {}).items():
        if "." in key and "_delete_" not in key and not isinstance(value, dict):
            resolved = reduce(_get_child, key.split("."), cfg)
            if resolved != value:
                raise UserError(
                    f"{key}={value} cannot take effect: it follows from the data, "
                    f"size or max_detections, which make it {resolved}. Set those instead."
                )
    return cfg


def resolve_model(model: dict[str, Any], num_classes: int, size: int) -> None:
    """Set every `num_classes` and `input_side` in the config `model`, in place."""
    for section in iter_sections(model):
        if "input_side" in section:
            section["input_side"] = size
        # A classification backbone's own `num_classes` counts ImageNet's, or is off.
        if "num_classes" in section and section is not model.get("backbone"):
            section["num_classes"] = num_classes


def get_eval_loader_cfg(cfg: Config, split: str) -> dict[str, Any]:
    """Return the val or test loader's config, whose batch size defaults to the training one."""
    return {"batch_size": cfg.train_dataloader.batch_size, **cfg[f"{split}_dataloader"]}


def _resolve_loaders(cfg: Config, annotations: AnnotatedDataset) -> None:
    classes = list(annotations.classes)
    for split in SPLITS:
        dataset = cfg[f"{split}_dataloader"].dataset
        dataset.update(
            data_root=cfg.data or str(annotations.root),
            size=cfg.size,
            tile=cfg.tile,
            metainfo=dict(classes=classes, roles=[annotations.roles.get(name) for name in classes]),
        )
        for transform in dataset.pipeline:
            if transform["type"] == "Letterbox":
                transform["size"] = cfg.size


def iter_sections(node: object) -> Iterator[dict[str, Any]]:
    """Yield each dict in `node`, at any depth."""
    if isinstance(node, dict):
        yield node
        node = list(node.values())
    if isinstance(node, list | tuple):
        for child in node:
            yield from iter_sections(child)


def drop_keys(node: Any, keys: set[str]) -> Any:
    """Return a copy of `node` without `keys`, at any depth."""
    if isinstance(node, dict):
        return {key: drop_keys(value, keys) for key, value in node.items() if key not in keys}
    return (
        type(node)(drop_keys(child, keys) for child in node)
        if isinstance(node, list | tuple)
        else node
    )


def _get_child(node: Any, key: str) -> Any:
    return node[int(key)] if isinstance(node, list | tuple) else node[key]
