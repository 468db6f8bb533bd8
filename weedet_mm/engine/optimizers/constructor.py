"""The optimizer constructor, which assigns every trainable parameter to a group."""

from mmengine.optim import DefaultOptimWrapperConstructor, OptimWrapper
from torch import nn

from weedet_mm.registry import OPTIM_WRAPPER_CONSTRUCTORS, OPTIM_WRAPPERS, OPTIMIZERS


@OPTIM_WRAPPER_CONSTRUCTORS.register_module()
class DecayGroupsConstructor(DefaultOptimWrapperConstructor):
    """Builds the parameter groups "weights", "scales" and "biases". Only "weights" decays.

    MMYOLO's constructor finds only attributes called `weight` or `bias`, so RevCol's alphas and
    BiFPN's input weights would never train. With `paramwise_cfg`, MMEngine's rules apply instead.
    """

    def __call__(self, model: nn.Module) -> OptimWrapper:
        if self.paramwise_cfg:
            return super().__call__(model)
        params_by_group: dict[str, list[nn.Parameter]] = dict(weights=[], scales=[], biases=[])
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                group_name = "weights" if parameter.ndim > 1 else "scales"
                params_by_group["biases" if name.endswith("bias") else group_name].append(parameter)
        groups = [
            dict(name=name, params=params) | ({} if name == "weights" else dict(weight_decay=0.0))
            for name, params in params_by_group.items()
            if params
        ]
        optimizer = OPTIMIZERS.build(dict(self.optimizer_cfg, params=groups))
        return OPTIM_WRAPPERS.build(dict(self.optim_wrapper_cfg, optimizer=optimizer))
