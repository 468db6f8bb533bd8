"""A stub for `mmcv._ext`, the extension with mmcv's compiled operators.

MMYOLO needs mmcv below 2.1, which has no compiled build for current PyTorch, and mmcv-lite lacks
the extension that `mmcv.ops` imports. The operators that detectors use fall back to torchvision.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType, SimpleNamespace
from typing import TYPE_CHECKING, Any, NoReturn

from weedet_mm.errors import UserError

if TYPE_CHECKING:
    from torch import Tensor

EXTENSION_NAME = "mmcv._ext"


class StubExtension(ModuleType):
    """Provides `nms`. Every other operator raises `UserError` when it is called."""

    @staticmethod
    def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int = 0) -> Tensor:
        from torchvision.ops import nms

        # With offset 1, mmcv counts a box's last pixel as inside it.
        boxes = boxes.float() + boxes.new_tensor([0, 0, offset, offset])
        return nms(boxes, scores.float(), iou_threshold)

    def __getattr__(self, name: str) -> Callable[..., NoReturn]:
        if name.startswith("__"):
            raise AttributeError(name)

        def raise_missing_operator(*args: object, **kwargs: object) -> NoReturn:
            raise UserError(
                f"This model calls mmcv's compiled operator {name!r}, which mmcv-lite lacks. "
                "Choose a layer that does not call it, or build mmcv 2.0.1 from source."
            )

        return raise_missing_operator


class StubExtensionFinder(Loader):
    """A `sys.meta_path` finder and loader that imports `mmcv._ext` as `StubExtension`."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name == EXTENSION_NAME else None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return StubExtension(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        """Do nothing: `StubExtension` defines the module's contents."""


def patch_extension_lookup(module: Any) -> None:
    """Replace `pkgutil.find_loader`, which Python has removed and `module` still calls."""
    module.pkgutil = SimpleNamespace(find_loader=find_spec)


def _is_extension_stubbed() -> bool:
    return isinstance(import_module(EXTENSION_NAME), StubExtension)


def patch_roi_align(module: Any) -> None:
    """Use torchvision's RoIAlign, so that two-stage configs need no `use_torchvision=True`."""
    if not _is_extension_stubbed():
        return
    original_roi_align = module.roi_align

    def roi_align(
        features: Tensor,
        rois: Tensor,
        output_size: tuple[int, int],
        spatial_scale: float = 1.0,
        sampling_ratio: int = 0,
        pool_mode: str = "avg",
        aligned: bool = True,
    ) -> Tensor:
        from torchvision import ops

        common_args = (features, rois, output_size, spatial_scale, sampling_ratio)
        if pool_mode == "avg":
            return ops.roi_align(*common_args, aligned)
        return original_roi_align(*common_args, pool_mode, aligned)

    module.roi_align = roi_align


def patch_focal_loss(module: Any) -> None:
    """Make `FocalLoss` use its CPU implementation on CUDA, in place of the compiled operator."""
    if not _is_extension_stubbed():
        return

    def sigmoid_focal_loss(pred: Tensor, target: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        num_classes = pred.size(1)  # the label `num_classes` is the background
        one_hot = module.F.one_hot(target, num_classes + 1)[:, :num_classes]
        return module.py_sigmoid_focal_loss(pred, one_hot, *args, **kwargs)

    module.sigmoid_focal_loss = sigmoid_focal_loss
