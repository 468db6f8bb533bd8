"""Muon (Jordan et al., 2024) for conv and linear weights, and AdamW for other parameters."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from weedet_mm.device import has_fast_bfloat16
from weedet_mm.registry import OPTIMIZERS
from weedet_mm.torch_private import foreach_add_, foreach_lerp, foreach_lerp_, foreach_mul_

# Five Newton-Schulz iterations of a * x + b * x^3 + c * x^5 map (0, 1] to about 1.
QUINTIC_COEFFICIENTS, NUM_ITERATIONS = (3.4445, -4.7750, 2.0315), 5
GRAM_ASPECT_RATIO = 1.5  # columns per row above which iterating on the Gram matrix is cheaper
ADAM_STEP_RMS = 0.2  # updates are scaled to AdamW's typical RMS, so one learning rate suits both


def orthogonalize(matrices: Tensor) -> Tensor:
    """Move the singular values of (n, rows, columns) matrices near 1; keep singular vectors."""
    if matrices.size(1) > matrices.size(2):
        return orthogonalize(matrices.mT).mT
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-12)
    if has_fast_bfloat16(x.device):
        return _run_newton_schulz(x.bfloat16()).to(x.dtype)
    is_wide = x.size(2) > GRAM_ASPECT_RATIO * x.size(1)
    return _run_gram_newton_schulz(x) if is_wide else _run_newton_schulz(x)


def _run_newton_schulz(x: Tensor) -> Tensor:
    a, b, c = QUINTIC_COEFFICIENTS
    for _ in range(NUM_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def _run_gram_newton_schulz(x: Tensor) -> Tensor:
    """Run the same iterations on the smaller `x @ x.mT`. Numerically unstable in bfloat16."""
    gram = x @ x.mT
    product = factor = _compute_iteration_matrix(gram)
    for _ in range(NUM_ITERATIONS - 1):
        gram = factor @ gram @ factor
        factor = _compute_iteration_matrix(gram)
        product = factor @ product
    return product @ x


def _compute_iteration_matrix(gram: Tensor) -> Tensor:
    """Return the matrix that applies one iteration to `x`, given `gram = x @ x.mT`."""
    a, b, c = QUINTIC_COEFFICIENTS
    factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
    factor.diagonal(dim1=1, dim2=2).add_(a)
    return factor


@OPTIMIZERS.register_module()
class MuonAdamW(torch.optim.Optimizer):
    """Updates each weight matrix along its orthogonalized Nesterov momentum.

    `torch.optim.Muon` takes no conv weights, handles one matrix at a time, and uses bfloat16
    even where that is emulated.

    Args:
        momentum: Muon's momentum coefficient.
        betas: AdamW's coefficients, for parameters with at most one dimension.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float,
        weight_decay: float = 0.0,
        momentum: float = 0.9,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
    ) -> None:
        defaults = dict(lr=lr, weight_decay=weight_decay, momentum=momentum, betas=betas, eps=eps)
        super().__init__(params, defaults)

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        """Update every parameter that has a gradient."""
        for group in self.param_groups:
            parameters = [p for p in group["params"] if p.grad is not None]
            if matrices := [p for p in parameters if p.ndim > 1]:
                self._step_muon(matrices, group)
            if vectors := [p for p in parameters if p.ndim <= 1]:
                self._step_adamw(vectors, group)

    def _step_muon(self, weights: list[Any], group: dict[str, Any]) -> None:
        gradients = [weight.grad for weight in weights]
        momenta = self._get_state_buffers(weights, "momentum")
        foreach_lerp_(momenta, gradients, 1 - group["momentum"])
        directions = foreach_lerp(gradients, momenta, group["momentum"])
        foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
        pairs_by_shape = defaultdict(list)
        for weight, direction in zip(weights, directions, strict=True):
            pairs_by_shape[weight.shape].append((weight, direction))
        for pairs in pairs_by_shape.values():
            # Input channels go last, which is already the memory layout of channels-last weights.
            stacked = torch.stack([direction.movedim(1, -1) for _, direction in pairs])
            matrices = stacked.flatten(2)
            updates = orthogonalize(matrices).reshape(stacked.shape).movedim(-1, 2).unbind()
            step_size = group["lr"] * ADAM_STEP_RMS * math.sqrt(max(matrices.shape[1:]))
            foreach_add_([weight for weight, _ in pairs], updates, alpha=-step_size)

    def _step_adamw(self, vectors: list[Any], group: dict[str, Any]) -> None:
        for p in vectors:
            self.state[p].setdefault("step", torch.zeros(()))
        adamw(
            vectors,
            [p.grad for p in vectors],
            self._get_state_buffers(vectors, "exp_avg"),
            self._get_state_buffers(vectors, "exp_avg_sq"),
            [],
            [self.state[p]["step"] for p in vectors],
            foreach=True,
            amsgrad=False,
            maximize=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            **{key: group[key] for key in ("lr", "weight_decay", "eps")},
        )

    def _get_state_buffers(self, parameters: list[Tensor], name: str) -> list[Tensor]:
        for p in parameters:
            if name not in self.state[p]:
                self.state[p][name] = torch.zeros_like(p)
        return [self.state[p][name] for p in parameters]
