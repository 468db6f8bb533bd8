"""Runtime information that needs no device synchronization."""

from typing import Any

from mmengine.hooks import RuntimeInfoHook

from weedet_mm.registry import HOOKS


@HOOKS.register_module()
class SyncFreeInfoHook(RuntimeInfoHook):
    """Skips MMEngine's per-step loss logging, which synchronizes. `EpochLosses` logs them."""

    def after_train_iter(self, runner: Any, **iteration: Any) -> None:  # type: ignore[override]
        pass
