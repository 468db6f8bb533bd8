"""BatchNorm momentum warm-up, for accurate running statistics from the first epoch."""

from typing import Any

from mmengine.hooks import Hook
from torch import nn

from weedet_mm.registry import HOOKS


@HOOKS.register_module()
class NormWarmupHook(Hook):
    """Raises BatchNorm's momentum at first, to average over the latest fraction `share` of steps.

    At YOLO's momentum of 0.03 running statistics need about 200 steps to converge, so a
    shorter run has a val mAP of 0 whatever it has learnt. The training itself does not change.
    """

    def __init__(self, share: float = 0.2) -> None:
        self.share = share

    def before_train(self, runner: Any) -> None:
        norms = (layer for layer in runner.model.modules() if isinstance(layer, nn.BatchNorm2d))
        self.momenta = {norm: norm.momentum for norm in norms if norm.momentum}

    def before_train_iter(self, runner: Any, **iteration: Any) -> None:
        warmup_momentum = 1 / (1 + self.share * runner.iter)
        for norm, base_momentum in self.momenta.items():
            norm.momentum = max(base_momentum, warmup_momentum)
