"""YOLOv8's head divides each loss by the sum of the assigned scores, so each must be a sum."""

import copy
import math
from collections.abc import Callable

from torch import Tensor, nn

from weedet_mm.errors import UserError


def use_sum_reduction(head: nn.Module) -> None:
    """Make a YOLOv8 head's losses sum. A mean would be divided by the number of anchors twice."""
    for name, reductions in dict(loss_cls=["mean"], loss_bbox=["mean", "none"]).items():
        loss = getattr(head, name)
        if getattr(loss, "reduction", None) in reductions:
            loss.reduction = "sum"


def validate_additive(
    name: str, loss: nn.Module, compute_loss: Callable[[nn.Module, int], Tensor]
) -> None:
    """Raise unless `compute_loss(loss, 2)`, on two equal anchors, is twice that on one.

    Each call gets a copy of `loss` on the CPU, since a loss may keep running statistics.
    """
    description = f"model.bbox_head.{name}, a {type(loss).__name__},"
    try:
        single, double = (
            compute_loss(copy.deepcopy(loss).cpu(), count).sum().item() for count in (1, 2)
        )
    except (AssertionError, AttributeError, RuntimeError, TypeError) as error:
        raise UserError(f"{description} fails on the head's inputs: {error}") from error
    if not math.isclose(double, 2 * single, rel_tol=0.01):
        raise UserError(
            f"{description} must return a sum over anchors, each times its `weight` if given: it "
            f"returns {single:.4g} for one anchor and {double:.4g} for two such anchors. "
            "The head divides by the sum of the weights."
        )
