"""`weedet train`: from a config to a finished run."""

import logging
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from mmengine import Config, dist
from mmengine.dataset import pseudo_collate

from weedet_mm.checkpoint.format import LAST_CHECKPOINT, Checkpoint, convert_to_builtin
from weedet_mm.checkpoint.provenance import (
    Provenance,
    load_run_provenance,
    load_starting_provenance,
    warn_of_trained_images,
)
from weedet_mm.config.loader import load_config, wrap_config_errors
from weedet_mm.config.resolver import replace_settings, resolve_config, validate_config
from weedet_mm.data.splitting.leakage import warn_of_leaks
from weedet_mm.data.splitting.split_record import SplitRecord
from weedet_mm.engine.data_setup import (
    LoadedData,
    compute_training_digest,
    load_data,
    validate_has_boxes,
)
from weedet_mm.engine.distributed import (
    broadcast_from_main,
    init_distributed,
    validate_same_on_all_ranks,
)
from weedet_mm.engine.resume import (
    inherit_reading_settings,
    load_last_checkpoint,
    validate_same_run,
)
from weedet_mm.engine.runner.runner import WeedRunner
from weedet_mm.engine.work_dir import select_work_dir, validate_work_dir
from weedet_mm.errors import UserError
from weedet_mm.utils.fileio import attribute_errors_to
from weedet_mm.utils.locking import lock_directory


def train(
    config: str | Path,
    overrides: Mapping[str, Any] | None = None,
    resume: bool = False,
    overwrite: bool = False,
    launcher: str = "none",
    shared: LoadedData | None = None,
) -> Path:
    """Train a config and return the run's directory.

    Example: `train("weedet_mm::rvdr/rvdr.py", dict(data="field", epochs=40))`.

    Args:
        config: A config file.
        overrides: Settings by dotted key, such as `data`, `size`, `epochs` and `work_dir`.
        resume: Continue the run in the directory, or start it if it has no checkpoint yet.
        overwrite: Replace the run in the directory.
        launcher: "pytorch" in each of the processes that torchrun starts.
        shared: The config's data, if it has been loaded and checked for leaks already.
    """
    cfg = load_config(config, overrides)
    resume = cfg.pop("resume", False) or resume  # an argument, and not one of the run's settings
    work_dir = select_work_dir(cfg, overrides or {}, overwrite)
    cfg = validate_config(replace_settings(cfg, work_dir=str(work_dir)))
    if cfg.get("tensorboard") and not find_spec("tensorboard"):
        raise UserError("TensorBoard is not installed. Run: pip install tensorboard")
    with init_distributed(launcher, cfg.device), ExitStack() as stack:
        last = earlier_record = None
        if dist.is_main_process():
            stack.enter_context(lock_directory(work_dir))
            validate_work_dir(work_dir, resume, overwrite)
            last = load_last_checkpoint(work_dir) if resume else None
            earlier_record = _load_earlier_record(cfg, work_dir, last)
        last, earlier_record = broadcast_from_main((last, earlier_record))
        cfg = inherit_reading_settings(cfg, last) if last else cfg
        start = None if last else load_starting_provenance(cfg)
        records = [record for record in (start and start.record, earlier_record) if record]
        data = shared or load_data(cfg, records=records)
        dataset = data.annotations
        cfg = resolve_config(cfg, dataset, overrides)
        validate_has_boxes(dataset, "train", "val")
        validate_same_on_all_ranks(compute_training_digest(dataset))
        if last:
            validate_same_run(last, cfg, dataset)
        if not shared:
            warn_of_leaks(dataset)
            if start:
                warn_of_trained_images(start, dataset)

        ancestor = earlier_record if last else start.record if start else None
        record = SplitRecord.from_dataset(dataset).with_ancestor(ancestor)
        scans = {image.scanned.digest: image.scanned for image in dataset.images}
        scans = (start.scans if start else {}) | scans
        with attribute_errors_to(work_dir):
            with wrap_config_errors(cfg.filename):
                runner = WeedRunner(cfg, data, record, [*scans.values()], last, launcher)
                _build_and_test_parts(runner)
            try:
                runner.train()
            finally:
                _close_log(runner.logger)
    return work_dir


def _load_earlier_record(
    cfg: Config, work_dir: Path, last: Checkpoint | None
) -> SplitRecord | None:
    """Return the split of the run that is resumed, or replaced with the same `auto_split`."""
    if last:
        return Provenance.load(work_dir / LAST_CHECKPOINT, last["meta"]).record
    replaced, auto_split = load_run_provenance(work_dir), convert_to_builtin(cfg)["auto_split"]
    is_same = replaced and replaced.meta["settings"]["auto_split"] == auto_split
    return replaced.record if replaced and is_same else None


def _build_and_test_parts(runner: WeedRunner) -> None:
    """Build what the runner builds lazily, so that an error in the config is reported as such."""
    runner.optim_wrapper = runner.build_optim_wrapper(runner.optim_wrapper)
    _ = runner.train_loop
    with torch.no_grad():  # modules that do not fit one another fail only when they run
        runner.model.eval().val_step(pseudo_collate([runner.val_dataloader.dataset[0]]))


def _close_log(logger: logging.Logger) -> None:
    for handler in list(logger.handlers):
        logger.removeHandler(handler)  # or the next `init_weights` writes to it
        with suppress(OSError):  # a full disk, which the checkpoint's own error names
            handler.close()
