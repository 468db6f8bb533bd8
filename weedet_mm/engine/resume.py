"""Loading a run's last checkpoint, and validating that the run can continue from it."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mmengine import Config, dist

from weedet_mm.checkpoint.format import (
    LAST_CHECKPOINT,
    Checkpoint,
    convert_to_builtin,
    load_checkpoint,
)
from weedet_mm.config.resolver import replace_settings
from weedet_mm.config.settings import FREE_KEYS, Effect, select_settings
from weedet_mm.data.structures import AnnotatedDataset
from weedet_mm.engine.data_setup import compute_image_digests, compute_training_digest
from weedet_mm.engine.work_dir import CONFIG_NAME
from weedet_mm.errors import UserError

MAX_LISTED_CHANGES = 5

logger = logging.getLogger(__name__)


def load_last_checkpoint(work_dir: Path) -> Checkpoint | None:
    """Return the content of `last.pth`, or None if the run has not finished an epoch."""
    if (work_dir / LAST_CHECKPOINT).exists():
        return load_checkpoint(work_dir / LAST_CHECKPOINT)
    logger.info(f"{work_dir} has no checkpoint yet, so the run starts from the beginning.")
    return None


def inherit_reading_settings(cfg: Config, last: Checkpoint) -> Config:
    """Return `cfg` with the run's values for the ambiguous-annotation settings that it lacks."""
    saved = select_settings(last["meta"]["settings"], Effect.READER | Effect.FREE_ON_RESUME)
    return replace_settings(cfg, **{name: saved[name] for name in saved if cfg.get(name) is None})


def validate_same_run(last: Checkpoint, cfg: Config, dataset: AnnotatedDataset) -> None:
    """Raise if the process count, a setting or the training data differs from `last`'s."""
    meta = last["meta"]
    if (processes := meta.get("processes", 1)) != dist.get_world_size():
        raise UserError(
            f"The run in {cfg.work_dir} had {processes} process(es), not {dist.get_world_size()}."
        )
    if changes := list(iter_setting_changes(meta["settings"], convert_to_builtin(cfg))):
        raise UserError(
            f"The run in {cfg.work_dir} has other settings: {_format_changes(changes)}. "
            f"To resume it as it was, name {Path(cfg.work_dir, CONFIG_NAME)} as the config."
        )
    if meta["data_digest"] != compute_training_digest(dataset):
        digests = compute_image_digests(dataset)
        changes = list(_iter_image_changes(last.get("photo_digests", digests), digests))
        raise UserError(
            f"The run in {cfg.work_dir} cannot resume: its train or val images or labels "
            f"differ from those in {dataset.root}. {_format_changes(changes)}".strip()
        )


def iter_setting_changes(old: Any, new: Any, key: str = "") -> Iterator[str]:
    """Describe each difference between two configs, apart from those in `FREE_KEYS`."""
    if isinstance(old, dict) and isinstance(new, dict):
        for name in sorted((old.keys() | new.keys()) - FREE_KEYS):
            yield from iter_setting_changes(old.get(name), new.get(name), f"{key}.{name}")
    elif old != new:
        yield f"{key[1:]} was {old!r} and is now {new!r}"


def _iter_image_changes(old: dict[str, int], new: dict[str, int]) -> Iterator[str]:
    for key in sorted(old.keys() | new.keys()):
        name = key.replace(" photo ", " image ", 1)
        if key not in old:
            yield f"{name} is new"
        elif key not in new:
            yield f"{name} is gone"
        elif old[key] != new[key]:
            yield f"{name} or its labels changed"


def _format_changes(changes: list[str]) -> str:
    unlisted_count = len(changes) - MAX_LISTED_CHANGES
    suffix = f"; and {unlisted_count} more" if unlisted_count > 0 else ""
    return "; ".join(changes[:MAX_LISTED_CHANGES]) + suffix
