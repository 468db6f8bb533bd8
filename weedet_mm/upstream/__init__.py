"""Every patch to mmcv, MMEngine, MMDetection and MMPreTrain, each with its reason."""

import sys
from types import ModuleType

from weedet_mm.upstream import (
    compiled_ops,
    config_paths,
    inference,
    multimodal,
    single_label,
    ssd_head,
    strict_loading,
)
from weedet_mm.upstream.environment import check_environment
from weedet_mm.upstream.import_hook import ImportHook, ModuleCallback
from weedet_mm.upstream.import_speed import speed_up_imports
from weedet_mm.upstream.warning_filters import hide_known_warnings

__all__ = ["check_environment", "install_patches", "speed_up_imports"]

PATCHES = {
    "mmengine.utils.package_utils": config_paths.patch_package_lookup,
    "mmengine.config.config": config_paths.patch_config,
    "mmengine.hub.hub": config_paths.patch_package_lookup,
    "mmengine.utils.dl_utils.misc": compiled_ops.patch_extension_lookup,
    "mmcv.utils.ext_loader": compiled_ops.patch_extension_lookup,
    "mmcv.ops.roi_align": compiled_ops.patch_roi_align,
    "mmdet.models.losses.focal_loss": compiled_ops.patch_focal_loss,
    "mmdet.models.dense_heads.anchor_head": single_label.patch_anchor_head,
    "mmdet.models.dense_heads.yolo_head": single_label.patch_yolov3_head,
    "mmdet.models.roi_heads.bbox_heads.bbox_head": single_label.patch_roi_head,
    "mmdet.models.dense_heads.ssd_head": ssd_head.add_missing_loss,
    "mmdet.apis.inference": inference.patch_inference,
    "mmdet.apis.det_inferencer": strict_loading.patch_inferencer,
    "mmpretrain.utils.dependency": multimodal.disable_multimodal,
}


def install_patches() -> None:
    """Patch the modules that are already imported, and the others when they are imported."""
    hide_known_warnings()
    sys.meta_path.insert(0, ImportHook(dict.fromkeys(PATCHES, _execute_and_patch)))
    sys.meta_path.append(compiled_ops.StubExtensionFinder())  # last, so a compiled mmcv wins
    for name, patch in PATCHES.items():
        if name in sys.modules:
            patch(sys.modules[name])


def _execute_and_patch(module: ModuleType, exec_module: ModuleCallback) -> None:
    exec_module(module)
    PATCHES[module.__name__](module)
