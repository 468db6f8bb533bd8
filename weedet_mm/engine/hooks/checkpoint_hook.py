"""Saving a run's config, checkpoints and history in `work_dir`."""

import csv
from collections.abc import Mapping
from pathlib import Path
from statistics import median_low
from typing import Any

from mmengine.dist import master_only
from mmengine.hooks import Hook

from weedet_mm import __version__
from weedet_mm.checkpoint.format import (
    BEST_CHECKPOINT,
    LAST_CHECKPOINT,
    convert_to_builtin,
    load_checkpoint,
    save_checkpoint,
)
from weedet_mm.config.loader import save_config
from weedet_mm.data.loading.saved_scans import SCANS_FILE_NAME, save_scans
from weedet_mm.engine.data_setup import compute_image_digests, compute_training_digest
from weedet_mm.engine.saved_results import remove_test_results
from weedet_mm.engine.work_dir import CONFIG_NAME, HISTORY_NAME, count_saved_epochs, remove_curves
from weedet_mm.registry import HOOKS
from weedet_mm.utils.fileio import atomic_open, skip_if_in_use


def get_best_row(history: list[dict[str, Any]]) -> dict[str, Any] | None:
    """Return the `history` row with the highest val mAP50-95; the latest, if several tie."""
    validated_rows = [row for row in history if "mAP50_95" in row]
    return max(reversed(validated_rows), key=lambda row: row["mAP50_95"], default=None)


@HOOKS.register_module()
class RunFilesHook(Hook):
    """Writes the config at the start, and the checkpoints and history after each epoch.

    A run that is being replaced stays intact until the new one has weights to save.
    """

    priority = "VERY_LOW"

    @master_only
    def before_train(self, runner: Any) -> None:
        work_dir, dataset = Path(runner.work_dir), runner.annotations
        self.data_meta = dict(
            data_digest=compute_training_digest(dataset),
            images=runner.split_record.to_dict(),
            image_size=median_low(max(image.size) for image in dataset.split("train")),
        )
        self.image_digests = compute_image_digests(dataset)
        for name in (BEST_CHECKPOINT, LAST_CHECKPOINT, CONFIG_NAME, HISTORY_NAME, SCANS_FILE_NAME):
            for partial_path in work_dir.glob(f".{name}.*.partial"):  # left by a kill during a save
                partial_path.unlink()
        checkpoint_paths = work_dir / BEST_CHECKPOINT, work_dir / LAST_CHECKPOINT
        self.is_replacing = not runner.epoch and any(map(Path.exists, checkpoint_paths))
        if not runner.epoch and not self.is_replacing:
            _reset_work_dir(runner)
        elif count_saved_epochs(work_dir) < runner.epoch:  # killed right after saving last.pth
            checkpoint = load_checkpoint(work_dir / LAST_CHECKPOINT)
            _save_derived_files(work_dir, checkpoint, runner.train_loop.history)

    @master_only
    def after_evaluated_epoch(self, runner: Any) -> None:
        work_dir, history = Path(runner.work_dir), runner.train_loop.history
        meta = dict(
            weedet_version=__version__,
            dataset_meta=runner.train_dataloader.dataset.metainfo,
            settings=convert_to_builtin(runner.cfg),
            processes=runner.world_size,
            **self.data_meta,
            **history[-1],
        )
        checkpoint = dict(
            meta=meta,
            state_dict=runner.detector.state_dict(),
            photo_digests=self.image_digests,
            optimizer=runner.optim_wrapper.state_dict(),
            param_schedulers=[item.state_dict() for item in runner.param_schedulers or ()],
            loop=runner.train_loop.state_dict(),
        )
        runner.call_hook("before_save_checkpoint", checkpoint=checkpoint)  # swaps in the EMA
        if self.is_replacing:
            _reset_work_dir(runner)
            self.is_replacing = False
        save_checkpoint(work_dir / LAST_CHECKPOINT, checkpoint)
        _save_derived_files(work_dir, checkpoint, history)


def _reset_work_dir(runner: Any) -> None:
    """Replace all but the checkpoints of an earlier run."""
    work_dir = Path(runner.work_dir)
    (work_dir / HISTORY_NAME).unlink(missing_ok=True)
    remove_test_results(work_dir)
    remove_curves(work_dir)
    save_config(runner.cfg, work_dir / CONFIG_NAME)
    for path in work_dir.glob("scans_v[0-9].npy"):
        path.unlink()
    save_scans(runner.scans, work_dir)


def _save_derived_files(
    work_dir: Path, checkpoint: Mapping[str, Any], history: list[dict[str, Any]]
) -> None:
    """Update `best.pth` and `history.csv` to match `checkpoint`, the contents of `last.pth`."""
    best_row = get_best_row(history)
    if best_row is None:
        (work_dir / BEST_CHECKPOINT).unlink(missing_ok=True)  # it can only be an earlier run's
    elif best_row is history[-1]:
        weights = dict(meta=checkpoint["meta"], state_dict=checkpoint["state_dict"])
        save_checkpoint(work_dir / BEST_CHECKPOINT, weights)
    _save_history(work_dir / HISTORY_NAME, history)


def _save_history(path: Path, history: list[dict[str, Any]]) -> None:
    with skip_if_in_use("The next epoch, or --resume, writes it."), atomic_open(path) as file:
        writer = csv.DictWriter(file, list({key: None for row in history for key in row}))
        writer.writeheader()
        writer.writerows(history)
