"""The table of settings: each top-level config name, its validator, and what it affects.

To add a setting, add a row. A command-line flag with that `dest` then overrides it. Give it a
default in `configs/_base_/` only if it is `FREE_ON_RESUME`: stored runs are compared by their
settings, and would otherwise differ.
"""

import math
from collections.abc import Callable, Mapping
from enum import Flag, auto
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from weedet_mm.errors import UserError
from weedet_mm.evaluation.spraying import validate_max_crop_hits

STRIDE = 32
MIN_SIZE = 2 * STRIDE  # BatchNorm needs more than one grid point, even in a batch of one
MAX_SIZE = 8192


class Effect(Flag):
    NONE = 0
    DATA = auto()  # selects a run's images and annotations; a test defaults to the checkpoint's
    READER = auto()  # is a field of `ReadOptions`
    RUNNER = auto()  # is an argument of MMEngine's `Runner`
    STUDY_KEY = auto()  # is a key of a study file, at its top level or in a model's entry
    TEST_IDENTITY = auto()  # is stored with test results, which another value does not replace
    FREE_ON_RESUME = auto()  # does not change what an epoch learns from the same annotations
    READING = DATA | READER | STUDY_KEY | TEST_IDENTITY


class Setting(NamedTuple):
    """One row of `SETTINGS`.

    Args:
        validate: Takes the name and a value other than None, and returns the normalized value.
        key: The dotted key of MMEngine's that this name abbreviates.
    """

    effects: Effect = Effect.NONE
    validate: Callable[[str, Any], Any] | None = None
    key: str | None = None


def validate_integer(name: str, value: Any, minimum: int = 1, maximum: float = math.inf) -> int:
    """Return `value`, or raise unless it is an integer from `minimum` to `maximum`."""
    if not isinstance(value, int) or not minimum <= value <= maximum:
        limits = f"of at least {minimum}" if maximum == math.inf else f"from {minimum} to {maximum}"
        raise UserError(f"{name} must be an integer {limits}, got {value!r}.")
    return value


def _validate_gigabytes(name: str, value: Any) -> float:
    if not isinstance(value, int | float) or value < 0:
        raise UserError(f"{name} must be a number of at least 0, got {value!r}.")
    return value


def _validate_tile(name: str, value: Any) -> int | None:
    return validate_integer(name, value, MIN_SIZE) if value else None


def _normalize_path(name: str, value: Any) -> str:
    return str(Path(str(value)).expanduser().resolve())


def _normalize_class_names(name: str, value: Any) -> list[str]:
    return [value] if isinstance(value, str) else [*map(str, value)]


_DATA, _FREE = Effect.DATA | Effect.STUDY_KEY, Effect.FREE_ON_RESUME
SETTINGS = {
    "data": Setting(_DATA | _FREE, _normalize_path),
    "size": Setting(_DATA, partial(validate_integer, minimum=MIN_SIZE, maximum=MAX_SIZE)),
    "tile": Setting(_DATA, _validate_tile),
    "auto_split": Setting(_DATA),
    "classes": Setting(Effect.READING, _normalize_class_names),
    **dict.fromkeys(["rename", "exif_frame"], Setting(Effect.READING)),
    **dict.fromkeys(
        ["roles", "encoding", "missing_labels", "iscrowd", "yolo_rows"],
        Setting(Effect.READING | _FREE),
    ),
    "epochs": Setting(Effect.STUDY_KEY, validate_integer, "train_cfg.max_epochs"),
    "batch": Setting(Effect.STUDY_KEY, validate_integer, "train_dataloader.batch_size"),
    "patience": Setting(Effect.STUDY_KEY | _FREE, validate_integer, "train_cfg.patience"),
    "seed": Setting(
        Effect.NONE, partial(validate_integer, minimum=0, maximum=2**31), "randomness.seed"
    ),
    "cache_gb": Setting(Effect.STUDY_KEY | _FREE, _validate_gigabytes),
    "pretrained": Setting(Effect.STUDY_KEY),
    "max_crop_hits": Setting(
        Effect.TEST_IDENTITY | _FREE, lambda _, value: validate_max_crop_hits(value)
    ),
    **dict.fromkeys(["device", "tensorboard", "cuda_graphs"], Setting(_FREE)),
    **dict.fromkeys(["recipe", "max_detections", "imagenet_weights", "resume"], Setting()),
    **dict.fromkeys(["custom_imports", "test_dataloader", "find_unused_parameters"], Setting()),
    **dict.fromkeys(["work_dir", "log_level"], Setting(Effect.RUNNER | _FREE)),
    **dict.fromkeys(
        [
            *("model", "load_from", "default_scope", "randomness", "env_cfg", "visualizer"),
            *("train_dataloader", "val_dataloader", "train_cfg", "val_cfg", "val_evaluator"),
            *("optim_wrapper", "param_scheduler", "default_hooks", "custom_hooks", "log_processor"),
        ],
        Setting(Effect.RUNNER),
    ),
}
SHORT_NAMES = {name: setting.key for name, setting in SETTINGS.items() if setting.key}


def get_setting_names(effects: Effect) -> list[str]:
    """Return the settings that have all of `effects`."""
    return [name for name, setting in SETTINGS.items() if effects in setting.effects]


def select_settings(settings: Mapping[str, Any], effects: Effect) -> dict[str, Any]:
    """Return the value of each setting that has all of `effects`, or None if it is absent."""
    return {name: settings.get(name) for name in get_setting_names(effects)}


# Keys at any depth of a config that a resumed run may change.
FREE_KEYS = {
    *get_setting_names(_FREE),
    *("data_root", "gpu_cache_share", "num_workers", "cudnn_benchmark"),
}
