from pathlib import Path

import torch
from mmengine.hooks import Hook

from tests.support import load_history, make_training_overrides
from weedet_mm.registry import HOOKS


@HOOKS.register_module()
class Spy(Hook):
    steps = start = runner = None

    def __init__(self, stop_at=None):
        self.stop_at = stop_at

    def before_train(self, runner):
        Spy.steps, Spy.runner = [], runner
        Spy.start = {name: p.detach().clone() for name, p in runner.model.named_parameters()}

    def after_train_iter(self, runner, batch_idx, data_batch, outputs):
        group = runner.optim_wrapper.optimizer.param_groups[0]
        tiles = runner.train_dataloader.batch_sampler.images_per_sample
        Spy.steps.append(dict(lr=group["lr"], tiles=tiles, shape=data_batch["inputs"].shape))
        if runner.iter == self.stop_at and not Path("stopped").exists():
            Path("stopped").touch()
            raise KeyboardInterrupt


def make_spy_overrides(data, stop_at=None, **settings):
    return make_training_overrides(
        data, custom_hooks=[dict(type="Spy", stop_at=stop_at)], **settings
    )


def load_state_dict(checkpoint):
    return torch.load(checkpoint)["state_dict"]


def assert_same_state(run, other):
    ends = [torch.load(directory / "last.pth") for directory in (run, other)]
    for key in ("state_dict", "ema_state_dict"):
        torch.testing.assert_close(*(end[key] for end in ends), rtol=0, atol=0)
    torch.testing.assert_close(*(end["optimizer"]["state"] for end in ends), rtol=0, atol=0)
    torch.testing.assert_close(
        *(load_state_dict(r / "best.pth") for r in (run, other)), rtol=0, atol=0
    )
    rows = [
        [row | dict(seconds=0) for row in load_history(directory)] for directory in (run, other)
    ]
    assert rows[0] == rows[1]
