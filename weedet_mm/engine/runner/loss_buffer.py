"""Reading the losses back from the device, a few steps at a time."""

import math
from collections import Counter
from typing import Any

import torch
from mmengine import dist
from torch import Tensor

from weedet_mm.errors import UserError

STEPS_PER_READ = 10  # the logger's own interval


def build_divergence_error(subject: str, epoch: int) -> UserError:
    """`subject` starts the message, as in "The loss is"."""
    return UserError(
        f"{subject} not finite in epoch {epoch}. Checkpoints from earlier epochs are intact. "
        "Lower optim_wrapper.optimizer.lr and train again."
    )


def compute_mean_losses(rank_sums: Counter[str]) -> tuple[int, dict[str, float]]:
    """Return the number of images that all ranks have seen, and each loss's mean over them."""
    sums: Counter[str] = Counter()
    for other_sums in dist.all_gather_object(rank_sums):
        sums.update(other_sums)
    image_count = sums.pop("images")
    return image_count, {
        name: total / image_count for name, total in sums.items() if "loss" in name
    }


class EpochLosses:
    """Sums an epoch's losses, passes them to MMEngine's log, and stops if one is not finite."""

    def __init__(self, runner: Any) -> None:
        self.hub, self.epoch = runner.message_hub, runner.epoch + 1
        self.remaining_steps = len(runner.train_dataloader)
        self.pending: list[tuple[int, dict[str, Tensor]]] = []
        self.sums: Counter[str] = Counter()

    def add(self, losses: dict[str, Tensor], image_count: int) -> None:
        self.pending.append((image_count, {name: value.detach() for name, value in losses.items()}))
        self.remaining_steps -= 1
        if len(self.pending) == STEPS_PER_READ or not self.remaining_steps:
            self._read_from_device()

    def _read_from_device(self) -> None:
        tensors = [value.reshape(()) for _, losses in self.pending for value in losses.values()]
        values = iter(torch.stack(tensors).tolist())
        for image_count, losses in self.pending:
            step = {name: next(values) for name in losses}
            if not math.isfinite(step["loss"]):
                raise build_divergence_error("The loss is", self.epoch)
            self.sums.update(
                {name: image_count * value for name, value in step.items()}, images=image_count
            )
            self.hub.update_scalars({f"train/{name}": value for name, value in step.items()})
        self.pending.clear()
