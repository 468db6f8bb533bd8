"""Broadcasting BatchNorm statistics before validation."""

from typing import Any

from mmengine import dist
from mmengine.hooks import Hook

from weedet_mm.registry import HOOKS


@HOOKS.register_module()
class BroadcastBuffersHook(Hook):
    """Broadcasts rank 0's BatchNorm statistics, so that validation uses those that are saved."""

    priority = "LOW"  # after the EMA weights are swapped in

    def before_val_epoch(self, runner: Any) -> None:
        for buffer in runner.model.buffers():
            dist.broadcast(buffer)
