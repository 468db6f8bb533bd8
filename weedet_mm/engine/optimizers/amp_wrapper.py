"""Mixed precision: bfloat16 for a detector's layers, and float32 for its losses."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from mmdet.models import FPN
from mmengine.model import is_model_wrapper
from mmengine.optim import OptimWrapper
from torch import Tensor, nn

from weedet_mm.device import has_fast_bfloat16
from weedet_mm.registry import OPTIM_WRAPPERS
from weedet_mm.torch_private import tree_map_only

PRECISIONS = ("auto", "bfloat16", "float32")
# In MMDetection and MMYOLO, calling one of these runs only layers; losses are computed later.
NETWORK_PARTS = ("backbone", "neck", "rpn_head", "bbox_head", "roi_head.bbox_head")


@OPTIM_WRAPPERS.register_module()
class MixedPrecisionOptimWrapper(OptimWrapper):
    """An `AmpOptimWrapper` alternative that also runs on a CPU. bfloat16 needs no loss scaling.

    Args:
        precision: "bfloat16", "float32", or "auto" for bfloat16 if the hardware supports it.
    """

    def __init__(self, precision: str = "auto", **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if precision not in PRECISIONS:
            raise ValueError(f"precision must be one of {PRECISIONS}, got {precision!r}.")
        self.device = self.optimizer.param_groups[0]["params"][0].device
        auto_precision = "bfloat16" if has_fast_bfloat16(self.device) else "float32"
        self.precision = auto_precision if precision == "auto" else precision

    @contextmanager
    def optim_context(self, model: Any) -> Iterator[None]:
        """Run the `NETWORK_PARTS` of `model` under autocast, if the precision is bfloat16."""
        with super().optim_context(model), ExitStack() as stack:
            if self.precision == "bfloat16":
                model = model.module if is_model_wrapper(model) else model
                for name, module in _iter_network_parts(model):
                    feeds_neck = name == "backbone" and hasattr(model, "neck")
                    self._add_autocast_hooks(module, stack, float_outputs=not feeds_neck)
            yield

    def _clip_grad(self) -> None:
        """Clip gradients, and keep their norm as a tensor. Logging it would synchronize."""
        parameters = [p for group in self.optimizer.param_groups for p in group["params"]]
        self.grad_norm = self.clip_func(parameters, **self.clip_grad_kwargs)

    def _add_autocast_hooks(self, part: nn.Module, stack: ExitStack, float_outputs: bool) -> None:
        autocast = torch.autocast(self.device.type, torch.bfloat16)

        def enter_autocast(module: nn.Module, inputs: Any) -> None:
            autocast.__enter__()

        def exit_autocast(module: nn.Module, inputs: Any, outputs: Any) -> Any:
            autocast.__exit__(None, None, None)
            return tree_map_only(Tensor, Tensor.float, outputs) if float_outputs else outputs

        stack.enter_context(part.register_forward_pre_hook(enter_autocast))
        stack.enter_context(part.register_forward_hook(exit_autocast, always_call=True))
        for conv in part.modules() if isinstance(part, FPN) else ():
            if isinstance(conv, nn.Conv2d) and (conv.stride, conv.padding) == ((2, 2), (1, 1)):
                stack.enter_context(conv.register_forward_pre_hook(_pad_single_column))


def _pad_single_column(conv: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    """Zero-pad a feature map of width 1, as the conv's padding would.

    On a CPU, a strided conv of a 1x1 bfloat16 input gets an incorrect weight gradient
    (PyTorch 2.14). FPN's extra levels have such inputs when images are small.
    """
    return nn.functional.pad(inputs[0], (0, 1, 0, 1)) if inputs[0].size(-1) == 1 else inputs[0]


def _iter_network_parts(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    for name in NETWORK_PARTS:
        part: Any = model
        for attribute in name.split("."):
            part = getattr(part, attribute, None)
        if part is not None:
            yield name, part
