"""Building a detector from a bundle or a checkpoint. A bundle needs no torch."""

from collections.abc import Sequence
from pathlib import Path

from weedet_mm.errors import UserError
from weedet_mm.runtime import Detector
from weedet_mm.runtime.base_detector import BaseDetector
from weedet_mm.runtime.bundle import BUNDLE_FILE_NAME
from weedet_mm.upstream import check_environment
from weedet_mm.weights import is_shipped, locate_model


def open_model(
    model: str | Path,
    threshold: float | None = None,
    tile: int | None = None,
    device: str | None = None,
    threads: int | None = None,
    precision: str = "auto",
    configs: Sequence[str | Path] = (),
    class_agnostic: bool = True,
) -> BaseDetector:
    """Return a detector for a bundle, a checkpoint, a run directory or a shipped model's name.

    For a bundle, `device` is the provider.
    """
    path = locate_model(model)
    if not path.exists():
        raise UserError(f"{path}: no such bundle or checkpoint. The shipped model is sprig.")
    has_checkpoint = any(path.glob("*.pth"))
    # The full install has PyTorch for a GPU, and ONNX Runtime for the CPU alone.
    prefers_torch = is_shipped(path) and has_checkpoint and str(device).startswith("cuda")
    is_bundle = (path / BUNDLE_FILE_NAME).exists() or (path.is_dir() and not has_checkpoint)
    if is_bundle and not prefers_torch:
        return Detector(
            path, threshold, tile, None, device or "cpu", threads, precision, class_agnostic
        )
    if path.parent.joinpath(BUNDLE_FILE_NAME).exists() and path.suffix != ".pth":
        raise UserError(f"{path} is part of a bundle. Pass its directory, {path.parent}.")
    check_environment()
    import torch

    from weedet_mm.checkpoint.model_loader import load_model
    from weedet_mm.deploy.inference.checkpoint_detector import CheckpointDetector

    torch.set_num_threads(threads or torch.get_num_threads())
    loaded = load_model(path, configs, device)
    return CheckpointDetector(loaded, threshold, tile, class_agnostic=class_agnostic)
