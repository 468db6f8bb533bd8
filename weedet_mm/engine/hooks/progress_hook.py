"""Console output during training."""

import logging
from typing import Any

from mmengine.dist import master_only
from mmengine.hooks import Hook
from tqdm import tqdm

from weedet_mm.device import format_device
from weedet_mm.engine.hooks.checkpoint_hook import get_best_row
from weedet_mm.registry import HOOKS

logger = logging.getLogger(__name__)


@HOOKS.register_module()
class ProgressHook(Hook):
    """Logs one line per epoch and, on a terminal, shows one progress bar for the run."""

    priority = "LOWEST"

    @master_only
    def before_train(self, runner: Any) -> None:
        dataset, wrapper = runner.train_dataloader.dataset, runner.optim_wrapper
        process_text = f" in each of {runner.world_size} processes" if runner.distributed else ""
        logger.info(
            f"Training on {len(dataset)} images at {dataset.size} px, "
            f"for {runner.max_epochs} epochs of batch {runner.cfg.train_dataloader.batch_size}"
            f"{process_text}. Classes: {', '.join(dataset.metainfo['classes'])}.\n"
            f"{format_device(runner.detector.data_preprocessor.device)}; "
            f"{getattr(wrapper, 'precision', type(wrapper).__name__)}; "
            f"{type(wrapper.optimizer).__name__}, {runner.cfg.recipe} recipe. "
            f"Full log: {runner.logger.log_file}"
        )
        cached_paths = dataset.cache.cached_images
        if uncached_count := sum(image.path not in cached_paths for image in dataset.images):
            logger.warning(f"{uncached_count} images exceed cache_gb, and are decoded at each use.")
        self.bar = tqdm(
            total=runner.max_iters,
            initial=runner.iter,
            smoothing=0,
            leave=False,
            disable=None,
            bar_format="{percentage:3.0f}% |{bar}| {remaining} left",
        )

    @master_only
    def after_train_iter(self, runner: Any, **iteration: Any) -> None:
        self.bar.update()

    @master_only
    def after_evaluated_epoch(self, runner: Any) -> None:
        history = runner.train_loop.history
        row, width = history[-1], len(str(runner.max_epochs))
        fields = [f"epoch {row['epoch']:{width}}/{runner.max_epochs}", f"loss {row['loss']:7.3f}"]
        if "mAP50" in row:
            fields.append(
                "val P {precision:.3f}  R {recall:.3f}  "
                "mAP50 {mAP50:.3f}  mAP50-95 {mAP50_95:.3f}".format(**row)
                + ("*" if get_best_row(history) is row else " ")
            )
        fields.append(f"{row['seconds']:.1f} s")
        if self.bar.disable:
            remaining_seconds = (runner.max_epochs - row["epoch"]) * row["seconds"]
            fields.append(f"{tqdm.format_interval(remaining_seconds)} left")
        with tqdm.external_write_mode():
            logger.info("  ".join(fields))

    @master_only
    def after_train(self, runner: Any) -> None:
        self.bar.close()
        loop = runner.train_loop
        if runner.epoch < runner.max_epochs and loop.should_stop_early():
            logger.info(f"Stopped early: no mAP gain in patience={loop.patience} epochs.")
        if best_row := get_best_row(loop.history):
            logger.info(
                f"Best: epoch {best_row['epoch']}, val mAP50-95 {best_row['mAP50_95']:.3f}. "
                f"The run is in {runner.work_dir}"
            )
