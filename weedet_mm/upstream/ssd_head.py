"""In MMDetection 3.3.0, prediction reads a head's `loss_cls`, which SSD's head never sets."""

from typing import Any


def add_missing_loss(module: Any) -> None:
    """Give `SSDHead` a `loss_cls` attribute."""
    module.SSDHead.loss_cls = None
