"""The rows of `history.csv`, as TensorBoard curves."""

from pathlib import Path
from typing import Any

from mmengine.hooks import Hook

from weedet_mm.engine.work_dir import TENSORBOARD_NAME, remove_curves
from weedet_mm.registry import HOOKS


@HOOKS.register_module()
class TensorBoardHook(Hook):
    """Rewrites the curves at each start. MMEngine's backend would repeat a resumed epoch."""

    priority = "LOWEST"
    writer: Any = None

    def before_train(self, runner: Any) -> None:
        if runner.train_loop.history:
            self._open_writer(runner)

    def after_evaluated_epoch(self, runner: Any) -> None:
        if self.writer:
            self._write_row(runner.train_loop.history[-1])
        else:  # only now, since a run that is being replaced keeps its curves until here
            self._open_writer(runner)

    def after_train(self, runner: Any) -> None:
        if self.writer:
            self.writer.close()

    def _open_writer(self, runner: Any) -> None:
        from torch.utils.tensorboard import SummaryWriter  # an optional package

        remove_curves(Path(runner.work_dir))
        self.writer = SummaryWriter(str(Path(runner.work_dir, TENSORBOARD_NAME)))
        for row in runner.train_loop.history:
            self._write_row(row)

    def _write_row(self, row: dict[str, Any]) -> None:
        for name in row.keys() - {"epoch"}:
            self.writer.add_scalar(name, row[name], row["epoch"])
        self.writer.flush()
