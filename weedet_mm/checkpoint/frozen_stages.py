"""Rejecting frozen stages that no starting weights fill."""

from torch import nn

from weedet_mm.checkpoint.pretrained import get_init_checkpoints
from weedet_mm.errors import UserError


def validate_frozen_stages(module: nn.Module, name: str, loaded: nn.Module | None = None) -> None:
    """Raise if `frozen_stages` would keep random weights in `module`, which is in training mode.

    Args:
        name: The dotted key of `module` in the config.
        loaded: A submodule that has been given pretrained weights.
    """
    if module is loaded or get_init_checkpoints(dict(init_cfg=getattr(module, "init_cfg", None))):
        return
    if hasattr(module, "frozen_stages") and any(
        parameter.ndim > 1 and not parameter.requires_grad for parameter in module.parameters()
    ):
        raise UserError(
            f"{name}.frozen_stages={module.frozen_stages} would freeze random weights, since none "
            "are loaded into it. Set it to -1, or start from weights with --init, --pretrained or "
            "init_cfg."
        )
    for child_name, child in module.named_children():
        validate_frozen_stages(child, f"{name}.{child_name}", loaded)
