"""The forward pass of RevCol's columns, and a backward pass that inverts them.

A level's output is `level(finer, coarser) + alpha * previous`. Going from the top level down,
`coarser` has always just been recovered, so `previous` follows by subtraction.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn


def run_columns(columns: Any, stem: Tensor) -> Sequence[Tensor]:
    """Return the last column's (batch, channels, h, w) output at each level."""
    previous: list[Tensor] = []
    for column in columns:
        outputs, finer = [], stem
        for index, level in enumerate(column):
            finer = level(finer, previous[index + 1] if level.lift else None)
            if level.alpha is not None:
                finer = finer + level.alpha[:, None, None] * previous[index]  # PNNX has no addcmul
            outputs.append(finer)
        previous = outputs
    return previous


def run_columns_reversibly(columns: nn.Module, stem: Tensor) -> Sequence[Tensor]:
    """Like `run_columns`, but saves only the stem and the outputs for the backward pass."""
    return _ReversibleColumns.apply(columns, stem, *_get_trainable_params(columns))


def _get_trainable_params(module: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in module.parameters() if parameter.requires_grad]


@contextmanager
def _preserve_buffers(module: nn.Module) -> Iterator[None]:
    """Restore buffers on exit, so that recomputation does not update BatchNorm statistics."""
    saved_buffers = [buffer.clone() for buffer in module.buffers()]
    try:
        yield
    finally:
        for buffer, value in zip(module.buffers(), saved_buffers, strict=True):
            buffer.copy_(value)


class _ReversibleColumns(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, columns: nn.Module, stem: Tensor, *_: Tensor) -> tuple[Tensor, ...]:
        outputs = run_columns(columns, stem)
        device = stem.device.type
        ctx.columns = columns
        ctx.autocast = (device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device))
        ctx.save_for_backward(stem, *outputs)
        return tuple(outputs)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *output_grads: Tensor) -> tuple[Tensor | None, ...]:
        stem, *outputs = ctx.saved_tensors
        stem_grad, grads = torch.zeros_like(stem), list(output_grads)
        weight_grads: dict[Tensor, Tensor] = {}
        with _preserve_buffers(ctx.columns):
            for column in reversed(ctx.columns):
                # With the stem in front, level i reads entry i and writes entry i + 1.
                activations, grads = [stem, *outputs], [stem_grad, *grads]
                outputs, previous_grads = _invert_column(
                    column, activations, grads, weight_grads, ctx.autocast
                )
                stem_grad, grads = grads[0], previous_grads
        return None, stem_grad, *map(weight_grads.get, _get_trainable_params(ctx.columns))


def _invert_column(
    column: Any,
    activations: list[Tensor],
    grads: list[Tensor],
    weight_grads: dict[Tensor, Tensor],
    autocast: tuple[str, torch.dtype, bool],
) -> tuple[list[Tensor], list[Tensor]]:
    """Accumulate `grads` and `weight_grads`; return the previous column's outputs and gradients."""
    previous: list[Tensor] = []  # filled from the top, so entry 0 is the level just above
    previous_grads: list[Tensor] = []
    for index, level in reversed(list(enumerate(column))):
        grad = grads[index + 1]
        finer = activations[index].detach().requires_grad_()
        coarser = previous[0].detach().requires_grad_() if level.lift else None
        with torch.enable_grad(), torch.autocast(*autocast):
            fused = level(finer, coarser)
        weights = [weight for weight in _get_trainable_params(level) if weight is not level.alpha]
        inputs = [finer] if coarser is None else [finer, coarser]
        level_grads = torch.autograd.grad(fused, [*inputs, *weights], grad.to(fused.dtype))
        weight_grads.update(zip(weights, level_grads[len(inputs) :], strict=True))
        grads[index] = grads[index] + level_grads[0]
        if coarser is not None:
            previous_grads[0] = previous_grads[0] + level_grads[1]
        if level.alpha is not None:
            alpha = level.alpha[:, None, None]
            previous.insert(0, (activations[index + 1] - fused.detach()) / alpha)
            previous_grads.insert(0, alpha * grad)
            weight_grads[level.alpha] = (grad * previous[0]).sum(dim=(0, 2, 3))
    return previous, previous_grads
