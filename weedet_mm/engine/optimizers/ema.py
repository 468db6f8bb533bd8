"""Exponential moving averages (EMA) of model weights, with one fused update per step."""

import math

from mmengine.model import BaseAveragedModel
from torch import Tensor, nn

from weedet_mm.registry import MODELS
from weedet_mm.torch_private import foreach_lerp_


class FusedEMA(BaseAveragedModel):
    """An EMA of parameters and buffers. MMEngine's classes update each tensor separately."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model, update_buffers=True)
        self.ema_tensors = _get_float_tensors(self.module)
        self.model_tensors = _get_float_tensors(model)

    def compute_momentum(self, steps: int) -> float:
        """Return the weight of the current model in the update that follows `steps` updates."""
        raise NotImplementedError

    def update_parameters(self, model: nn.Module) -> None:
        """Update the EMA. The first call copies `model`."""
        if steps := int(self.steps):  # `steps` is on the CPU, so this does not synchronize
            foreach_lerp_(self.ema_tensors, self.model_tensors, self.compute_momentum(steps))
        else:
            self.module.load_state_dict(model.state_dict())
        self.steps.add_(1)


@MODELS.register_module()
class RecentStepsEMA(FusedEMA):
    """An EMA over about the last fraction `share` of the steps so far, for runs of any length.

    YOLO's EMA schedule needs thousands of steps before it averages over more than a few.
    """

    def __init__(self, model: nn.Module, share: float = 0.05) -> None:
        super().__init__(model)
        self.share = share

    def compute_momentum(self, steps: int) -> float:
        return 1 / (1 + self.share * steps)


@MODELS.register_module()
class FusedExpMomentumEMA(FusedEMA):
    """YOLO's EMA schedule, equivalent to MMYOLO's `ExpMomentumEMA` with `update_buffers`."""

    def __init__(self, model: nn.Module, momentum: float = 0.0001, gamma: int = 2000) -> None:
        super().__init__(model)
        self.momentum, self.gamma = momentum, gamma

    def compute_momentum(self, steps: int) -> float:
        return self.momentum + (1 - self.momentum) * math.exp(-(1 + steps) / self.gamma)


def _get_float_tensors(model: nn.Module) -> list[Tensor]:
    return [tensor for tensor in model.state_dict().values() if tensor.is_floating_point()]
