"""Registered plugins: importing this package makes their `type=` names available."""

from weedet_mm.models.backbones.csp_darknet import PluggableCSPDarknet
from weedet_mm.models.backbones.csp_darknet_tiny import CSPDarknetTiny
from weedet_mm.models.backbones.dual_gelan import DualGELAN
from weedet_mm.models.backbones.revcol import RevCol
from weedet_mm.models.backbones.sprig_net import SprigNet
from weedet_mm.models.data_preprocessor import HostBoxesPreprocessor
from weedet_mm.models.dense_heads.efficientdet_head import EfficientDetHead
from weedet_mm.models.dense_heads.narrow_head import NarrowHeadModule
from weedet_mm.models.dense_heads.yolov8_head import PixelYOLOv8Head
from weedet_mm.models.layers.dwr import DWR, C2fDWR
from weedet_mm.models.layers.gelan import GELAN, PoolingDownsample
from weedet_mm.models.layers.gsconv import GSBottleneck, GSConv, VoVGSCSPC
from weedet_mm.models.layers.mobilevit import C2fMobileViTv3, MobileViTv3
from weedet_mm.models.losses.iou import SyncFreeIoULoss
from weedet_mm.models.losses.mpdiou import InnerMPDIoULoss, MPDIoULoss
from weedet_mm.models.losses.scaled import ScaledCrossEntropyLoss
from weedet_mm.models.necks.bifpn import WeightedBiFPN
from weedet_mm.models.necks.pafpn import PluggablePAFPN, SlimNeck
from weedet_mm.models.necks.separable_bifpn import SeparableBiFPN
from weedet_mm.models.necks.ssd import FittedSSDNeck
from weedet_mm.models.necks.sum_pafpn import SumPAFPN
from weedet_mm.models.necks.yolov4_tiny import YOLOv4TinyNeck
from weedet_mm.models.task_modules.assigners import SparseTaskAlignedAssigner
from weedet_mm.models.task_modules.prior_generators import (
    FittedAnchorGenerator,
    FittedSSDAnchorGenerator,
)

__all__ = [
    "DWR",
    "GELAN",
    "C2fDWR",
    "C2fMobileViTv3",
    "CSPDarknetTiny",
    "DualGELAN",
    "EfficientDetHead",
    "FittedAnchorGenerator",
    "FittedSSDAnchorGenerator",
    "FittedSSDNeck",
    "GSBottleneck",
    "GSConv",
    "HostBoxesPreprocessor",
    "InnerMPDIoULoss",
    "MPDIoULoss",
    "MobileViTv3",
    "NarrowHeadModule",
    "PixelYOLOv8Head",
    "PluggableCSPDarknet",
    "PluggablePAFPN",
    "PoolingDownsample",
    "RevCol",
    "ScaledCrossEntropyLoss",
    "SeparableBiFPN",
    "SlimNeck",
    "SparseTaskAlignedAssigner",
    "SprigNet",
    "SumPAFPN",
    "SyncFreeIoULoss",
    "VoVGSCSPC",
    "WeightedBiFPN",
    "YOLOv4TinyNeck",
]
