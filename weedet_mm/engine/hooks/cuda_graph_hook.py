"""Replaying a detector's layers as CUDA graphs, which saves launching each kernel from Python."""

from collections.abc import Callable
from typing import Any

import torch
from mmengine.hooks import Hook
from torch import Tensor, nn

from weedet_mm.errors import UserError
from weedet_mm.registry import HOOKS
from weedet_mm.torch_private import tree_leaves, tree_map_only

SUBMODULE_NAMES = ("backbone", "neck", "bbox_head")


@HOOKS.register_module()
class CudaGraphHook(Hook):
    """Captures a one-stage detector's forward and backward passes at the full batch size.

    A graph holds BatchNorm's momentum as a constant, so capture waits until it stops changing.
    Validation, the losses and an epoch's short last batch run eagerly.
    """

    priority = "LOW"  # after the hook that sets the momentum

    def before_train(self, runner: Any) -> None:
        model = runner.detector
        if not all(hasattr(model, name) for name in SUBMODULE_NAMES):
            raise UserError(f"cuda_graphs=True needs a detector with {', '.join(SUBMODULE_NAMES)}.")
        if runner.distributed or runner.optim_wrapper._accumulative_counts > 1:
            raise UserError("cuda_graphs=True needs one process and accumulative_counts=1.")
        self.is_pending = can_capture(model.data_preprocessor.device)
        self.momenta: list[float | None] | None = None

    def before_train_iter(self, runner: Any, batch_idx: int, data_batch: Any = None) -> None:
        if not self.is_pending:
            return
        model, previous = runner.detector, self.momenta
        self.momenta = [m.momentum for m in model.modules() if isinstance(m, nn.BatchNorm2d)]
        if self.momenta == previous and batch_idx == 0:  # only the last batch can be short
            images = model.data_preprocessor(data_batch, training=True)["inputs"]
            use_bfloat16 = getattr(runner.optim_wrapper, "precision", "") == "bfloat16"
            capture_graphs(model, images, use_bfloat16)
            self.is_pending = False


def can_capture(device: torch.device) -> bool:
    """Return whether `device` supports CUDA graphs."""
    return device.type == "cuda"


def capture_graphs(model: nn.Module, images: Tensor, use_bfloat16: bool) -> None:
    """Replace each submodule's `forward` with a CUDA graph for batches shaped like `images`."""
    modules = tuple(getattr(model, name) for name in SUBMODULE_NAMES)
    eager_forwards = [module.forward for module in modules]
    buffers = [buffer.clone() for buffer in model.buffers()]
    with torch.autocast(images.device.type, torch.bfloat16, use_bfloat16, cache_enabled=False):
        inputs = [images]
        with torch.no_grad():
            for module in modules[:-1]:
                inputs.append(tree_map_only(Tensor, _clone_as_leaf, module(inputs[-1])))
        torch.cuda.make_graphed_callables(modules, tuple(zip(inputs)), allow_unused_input=True)
    for buffer, saved in zip(model.buffers(), buffers, strict=True):
        buffer.copy_(saved)  # the warm-up passes updated BatchNorm's statistics
    for module, eager, sample in zip(modules, eager_forwards, inputs, strict=True):
        module.forward = _dispatch_by_shape(module.forward, eager, tree_leaves(sample)[0].shape)


def _clone_as_leaf(tensor: Tensor) -> Tensor:
    return tensor.clone().requires_grad_()


def _dispatch_by_shape(graphed: Callable, eager: Callable, shape: torch.Size) -> Callable:
    return lambda x: (graphed if tree_leaves(x)[0].shape == shape else eager)(x)
