"""Training and testing. Importing this package registers its loop, hooks and optimizer parts."""

from weedet_mm.config.loader import load_config
from weedet_mm.engine.hooks.checkpoint_hook import RunFilesHook
from weedet_mm.engine.hooks.cuda_graph_hook import CudaGraphHook
from weedet_mm.engine.hooks.lr_schedule_hook import ScheduleHook
from weedet_mm.engine.hooks.norm_warmup_hook import NormWarmupHook
from weedet_mm.engine.hooks.progress_hook import ProgressHook
from weedet_mm.engine.hooks.runtime_info_hook import SyncFreeInfoHook
from weedet_mm.engine.hooks.sync_buffers_hook import BroadcastBuffersHook
from weedet_mm.engine.hooks.tensorboard_hook import TensorBoardHook
from weedet_mm.engine.optimizers.amp_wrapper import MixedPrecisionOptimWrapper
from weedet_mm.engine.optimizers.constructor import DecayGroupsConstructor
from weedet_mm.engine.optimizers.ema import FusedExpMomentumEMA, RecentStepsEMA
from weedet_mm.engine.optimizers.muon import MuonAdamW
from weedet_mm.engine.runner.train_loop import AugmentedTrainLoop
from weedet_mm.engine.runner.val_loop import LossValLoop
from weedet_mm.engine.testing import evaluate
from weedet_mm.engine.training import train

__all__ = [
    "AugmentedTrainLoop",
    "BroadcastBuffersHook",
    "CudaGraphHook",
    "DecayGroupsConstructor",
    "FusedExpMomentumEMA",
    "LossValLoop",
    "MixedPrecisionOptimWrapper",
    "MuonAdamW",
    "NormWarmupHook",
    "ProgressHook",
    "RecentStepsEMA",
    "RunFilesHook",
    "ScheduleHook",
    "SyncFreeInfoHook",
    "TensorBoardHook",
    "evaluate",
    "load_config",
    "train",
]
