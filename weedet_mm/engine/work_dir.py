"""A run's directory: the names in it, and which of its files weedet_mm wrote and may replace."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from mmengine import Config

from weedet_mm.checkpoint.format import BEST_CHECKPOINT, LAST_CHECKPOINT, load_checkpoint
from weedet_mm.errors import UserError

CONFIG_NAME, HISTORY_NAME, LOG_NAME = "config.py", "history.csv", "train.log"
METRICS_NAME, PREDICTIONS_NAME, TENSORBOARD_NAME = "metrics.json", "predictions.json", "tensorboard"
MMENGINE_LOG_LINE = re.compile(rb"\d{4}/\d\d/\d\d \d\d:\d\d:\d\d - mmengine - ")


def select_work_dir(cfg: Config, overrides: Mapping[str, Any], overwrite: bool) -> Path:
    """Return the directory to train in.

    A run's `config.py` records where the run was written, which is not where a copy of the run, or
    a config that is derived from it, belongs.
    """
    config_path = Path(cfg.filename).resolve()
    if overrides.get("work_dir"):
        return Path(overrides["work_dir"]).resolve()
    if config_path.name == CONFIG_NAME and _is_run_config(config_path):
        return config_path.parent
    work_dir = Path(cfg.get("work_dir") or Path("work_dirs", config_path.stem)).resolve()
    is_derived_from_run = "metainfo" in cfg.train_dataloader.dataset and cfg.get("work_dir")
    if overwrite and is_derived_from_run and (work_dir / CONFIG_NAME).exists():
        raise UserError(
            f"{cfg.filename} takes work_dir={str(work_dir)!r} from a run's config, and --overwrite "
            "would replace that run. Name the directory to write with --work-dir."
        )
    return work_dir


def validate_work_dir(work_dir: Path, resume: bool, overwrite: bool) -> None:
    """Raise if training would replace a run without `overwrite`, or a file of another origin."""
    if resume and overwrite:
        raise UserError("Choose one of --resume and --overwrite.")
    checks: dict[str, Callable[[Path], bool]] = {
        CONFIG_NAME: _is_run_config,
        HISTORY_NAME: _is_history,
        BEST_CHECKPOINT: _is_checkpoint,
        LAST_CHECKPOINT: _is_checkpoint,
    }
    names = [name for name in checks if (work_dir / name).exists()]
    foreign_names = [name for name in names if not checks[name](work_dir / name)]
    if not names and not _is_absent_or_training_log(work_dir / LOG_NAME):
        foreign_names.append(LOG_NAME)
    if foreign_names:
        raise UserError(
            f"{work_dir / foreign_names[0]} is damaged or was not written by weedet_mm, and "
            "training would write to it. Move it, or choose another --work-dir."
        )
    if overwrite or not names:
        return
    if not resume:
        raise UserError(
            f"{work_dir} already holds a run. Choose another --work-dir, "
            "continue it with --resume, or replace it with --overwrite."
        )
    stopped_in_first_epoch = (work_dir / LOG_NAME).exists() and HISTORY_NAME not in names
    if LAST_CHECKPOINT not in names and not stopped_in_first_epoch:
        raise UserError(
            f"{work_dir} has no {LAST_CHECKPOINT} to resume from. --overwrite replaces its run."
        )


def count_saved_epochs(work_dir: Path) -> int:
    """Return the number of rows in `history.csv`, which is the last file that an epoch writes."""
    path = work_dir / HISTORY_NAME
    return path.read_bytes().count(b"\n") - 1 if path.exists() else 0


def remove_curves(work_dir: Path) -> None:
    """Delete the TensorBoard event files that hold a run's history."""
    for path in work_dir.glob(f"{TENSORBOARD_NAME}/events.out.tfevents.*"):
        if b"photos_seen" in path.read_bytes():
            path.unlink()


def _is_run_config(path: Path) -> bool:
    """A resolved config beside a run's other files. Alone, it is a copy that the user made."""
    text = path.read_bytes()
    is_resolved = b"metainfo" in text and not re.search(rb"(?m)^_base_", text)
    return is_resolved and any(
        path.with_name(name).exists() for name in (LOG_NAME, BEST_CHECKPOINT, LAST_CHECKPOINT)
    )


def _is_history(path: Path) -> bool:
    """A spreadsheet may have saved it again, with another separator."""
    return re.match(rb"\W*epoch\W+photos_seen\W", path.read_bytes()) is not None


def _is_checkpoint(path: Path) -> bool:
    try:
        load_checkpoint(path)
    except UserError:
        return False
    return True


def _is_absent_or_training_log(path: Path) -> bool:
    content = path.read_bytes() if path.exists() else b""
    return not content or MMENGINE_LOG_LINE.match(content) is not None
