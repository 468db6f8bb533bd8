"""The learning rate as a function of training progress."""

import math
from collections.abc import Sequence
from typing import Any

from mmengine.hooks import ParamSchedulerHook

from weedet_mm.registry import HOOKS

SHAPES = ("linear", "cosine", "step")
MAX_WARMUP_FRACTION = 0.2


@HOOKS.register_module()
class ScheduleHook(ParamSchedulerHook):
    """Stateless learning rate warm-up and decay, scaled to the run's length.

    A config's `param_scheduler`, if it has one, overrides this hook.

    Args:
        shape: "linear", "cosine" or "step".
        final_factor: The final learning rate, as a fraction of the optimizer's `lr`.
        steps: For "step": fractions of the run at which the learning rate falls by equal factors.
        warmup_epochs: Length of the warm-up, which never takes more than a fifth of the run.
        warmup_bias_lr: The initial learning rate of biases. Other parameters start at 0.
        warmup_momentum: SGD's initial momentum; None disables its warm-up.
    """

    priority = "HIGHEST"  # before the hook that logs the learning rate

    def __init__(
        self,
        shape: str = "linear",
        final_factor: float = 0.01,
        steps: Sequence[float] = (0.8, 0.9),
        warmup_epochs: float = 3,
        warmup_bias_lr: float = 0.0,
        warmup_momentum: float | None = None,
    ) -> None:
        if shape not in SHAPES:
            raise ValueError(f"shape must be one of {SHAPES}, got {shape!r}")
        self.shape, self.final_factor, self.steps = shape, final_factor, steps
        self.warmup_epochs = warmup_epochs
        self.warmup_bias_lr, self.warmup_momentum = warmup_bias_lr, warmup_momentum

    def compute_decay_factor(self, progress: float) -> float:
        """Return the learning rate's factor at `progress`, which runs from 0 to 1."""
        if self.shape == "step":
            step_count = sum(progress >= step for step in self.steps)
            return self.final_factor ** (step_count / len(self.steps))
        weight = 1 - progress if self.shape == "linear" else (1 + math.cos(math.pi * progress)) / 2
        return self.final_factor + (1 - self.final_factor) * weight

    def before_train_iter(self, runner: Any, batch_idx: int, data_batch: Any = None) -> None:
        if runner.param_schedulers:
            return
        max_warmup_steps = MAX_WARMUP_FRACTION * runner.max_iters
        warmup_steps = min(self.warmup_epochs * len(runner.train_dataloader), max_warmup_steps)
        warmup_factor = min(1, (runner.iter + 1) / max(warmup_steps, 1))
        decay_factor = self.compute_decay_factor(runner.iter / runner.max_iters)
        for group in runner.optim_wrapper.param_groups:  # the last one is what the log shows
            start_lr = self.warmup_bias_lr if group.get("name") == "biases" else 0
            target_lr = group.setdefault("initial_lr", group["lr"]) * decay_factor
            group["lr"] = start_lr + warmup_factor * (target_lr - start_lr)
            if self.warmup_momentum is not None and "momentum" in group:
                momentum = group.setdefault("initial_momentum", group["momentum"])
                momentum_range = momentum - self.warmup_momentum
                group["momentum"] = momentum - (1 - warmup_factor) * momentum_range
