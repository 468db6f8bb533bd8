"""The training loop that every model uses."""

import time
from typing import Any

import torch
from mmengine.runner import EpochBasedTrainLoop, set_random_seed

from weedet_mm.datasets.samplers import MOSAIC_IMAGE_COUNT
from weedet_mm.datasets.transforms.formatting import pack_batch
from weedet_mm.engine.hooks.checkpoint_hook import get_best_row
from weedet_mm.engine.runner.loss_buffer import (
    EpochLosses,
    build_divergence_error,
    compute_mean_losses,
)
from weedet_mm.registry import LOOPS, TRANSFORMS

MAX_NO_MOSAIC_FRACTION = 0.25
SEED_STEP, RANK_STEP = 1_000_003, 15_485_863  # primes, so that no two epochs share a seed soon


@LOOPS.register_module()
class AugmentedTrainLoop(EpochBasedTrainLoop):
    """Augments and packs each batch, and sums each epoch up in a row of `history`.

    Hooks get `after_evaluated_epoch` once that row is complete.

    Args:
        augment: The batch augmenter's config.
        mosaic: Whether samples are made of four images.
        close_mosaic_epochs: The last epochs use single images; at most a quarter of the run.
        patience: Stop once this many epochs have brought no better val mAP50-95.
        gpu_cache_share: The fraction of a GPU's free memory that may hold training images.
    """

    def __init__(
        self,
        runner: Any,
        dataloader: dict,
        augment: dict,
        mosaic: bool = True,
        close_mosaic_epochs: int = 10,
        patience: int | None = None,
        gpu_cache_share: float = 0.25,
        **loop_args: Any,
    ) -> None:
        self.augment = TRANSFORMS.build(augment)
        super().__init__(runner, dict(dataloader, collate_fn=list), **loop_args)
        no_mosaic_epochs = min(close_mosaic_epochs, int(MAX_NO_MOSAIC_FRACTION * self.max_epochs))
        self.mosaic_epochs = self.max_epochs - no_mosaic_epochs if mosaic else 0
        self.patience, self.gpu_cache_share = patience, gpu_cache_share
        self.history: list[dict[str, Any]] = []

    def run(self) -> torch.nn.Module:
        self._cache_images_on_gpu()
        self.runner.call_hook("before_train")
        while self.epoch < self.max_epochs and not (self.stop_training or self.should_stop_early()):
            start = time.perf_counter()
            self.run_epoch()
            image_count, losses = compute_mean_losses(self._losses.sums)
            row = dict(
                epoch=self.epoch,
                photos_seen=image_count + (self.history[-1]["photos_seen"] if self.history else 0),
                lr=self._learning_rate,
                **losses,
            )
            self._decide_current_val_interval()
            is_due = self.epoch >= self.val_begin and self.epoch % self.val_interval == 0
            if is_due or self.epoch == self.max_epochs:
                row |= self.runner.val_loop.run()
            self.history.append(row | dict(seconds=time.perf_counter() - start))
            self.runner.call_hook("after_evaluated_epoch")
        self.runner.call_hook("after_train")
        return self.runner.model

    def should_stop_early(self) -> bool:
        """Whether `patience` epochs of the history have no gain. An mAP of 0 is no plateau."""
        best = get_best_row(self.history)
        if not (self.patience and best and best["mAP50_95"] and "mAP50_95" in self.history[-1]):
            return False
        first_best = next(row for row in self.history if row.get("mAP50_95") == best["mAP50_95"])
        return self.epoch - first_best["epoch"] >= self.patience

    def run_epoch(self) -> None:
        # Seeded afresh, an epoch does not depend on whether the run was resumed before it.
        seed = self.runner.seed * SEED_STEP + self.runner.rank * RANK_STEP + self.epoch
        set_random_seed(seed % 2**32)
        self.dataloader.batch_sampler.images_per_sample = (
            MOSAIC_IMAGE_COUNT if self.epoch < self.mosaic_epochs else 1
        )
        self._losses = EpochLosses(self.runner)
        super().run_epoch()
        # The last step can corrupt the weights, and BatchNorm's statistics never reach a loss.
        weights = self.runner.model.state_dict().values()
        if not torch.stack([tensor.isfinite().all() for tensor in weights]).all():
            raise build_divergence_error("The weights are", self.epoch)

    def run_iter(self, idx: int, data_batch: list[dict[str, Any]]) -> None:
        runner, preprocessor = self.runner, self.runner.detector.data_preprocessor
        batch = self.augment(
            data_batch, self.dataloader.batch_sampler.images_per_sample, preprocessor.device
        )
        packed = pack_batch(batch, preprocessor)
        runner.call_hook("before_train_iter", batch_idx=idx, data_batch=packed)
        losses = runner.model.train_step(packed, optim_wrapper=runner.optim_wrapper)
        self._learning_rate = runner.optim_wrapper.optimizer.param_groups[0]["lr"]
        self._losses.add(losses, len(batch.images))
        runner.call_hook("after_train_iter", batch_idx=idx, data_batch=packed, outputs=losses)
        self._iter += 1

    def state_dict(self) -> dict[str, Any]:
        return dict(epoch=self.epoch, iter=self.iter, history=self.history)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._epoch, self._iter, self.history = state["epoch"], state["iter"], state["history"]

    def _cache_images_on_gpu(self) -> None:
        device = self.runner.detector.data_preprocessor.device
        if device.type == "cuda" and not self.dataloader.num_workers:  # workers cannot share them
            free_bytes, _ = torch.cuda.mem_get_info(device)
            self.dataloader.dataset.cache_on_device(device, self.gpu_cache_share * free_bytes)
