import pytest
import torch
from mmengine.hooks import Hook

from tests.spy import Spy, make_spy_overrides
from tests.support import CONFIGS, load_history, make_training_overrides
from weedet_mm.device import disable_tf32
from weedet_mm.engine import evaluate, train
from weedet_mm.registry import HOOKS

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
each_model = pytest.mark.parametrize("config", ["yolov8/yolov8n.py", "rvdr/rvdr.py", "mbm/mbm.py"])
FLOAT32 = {"optim_wrapper.precision": "float32"}


@HOOKS.register_module()
class ForbidSyncHook(Hook):
    """Raises on a sync in two steps, after cuDNN's autotuning and before any loss is read."""

    def after_train_iter(self, runner, **iteration):
        torch.cuda.set_sync_debug_mode("error" if 1 <= runner.iter < 3 else "default")


def train_and_get_losses(config, overrides):
    return [row["loss"] for row in load_history(train(CONFIGS / config, overrides, overwrite=True))]


@each_model
def test_training_loss_on_gpu_matches_cpu(config, field):
    on_cpu, on_gpu = (
        train_and_get_losses(
            config, make_training_overrides(field, batch=16, device=name, **FLOAT32)
        )
        for name in ("cpu", "cuda")
    )
    assert on_gpu == pytest.approx(on_cpu, rel=0.02)


@each_model
def test_training_steps_do_not_synchronize(config, field):
    try:
        hooks = [dict(type="ForbidSyncHook")]
        train(
            CONFIGS / config,
            make_training_overrides(field, batch=2, device="cuda", custom_hooks=hooks),
        )
    finally:
        torch.cuda.set_sync_debug_mode("default")


@each_model
def test_cuda_graphs_give_the_same_losses(config, field):
    overrides = make_spy_overrides(field, epochs=4, batch=6, device="cuda", **FLOAT32)
    overrides |= {"default_hooks.norm_warmup.share": 100, "optim_wrapper.optimizer.lr": 1e-4}
    eager_losses = train_and_get_losses(config, overrides)
    assert train_and_get_losses(config, overrides | dict(cuda_graphs=True)) == pytest.approx(
        eager_losses, rel=0.02
    )
    assert "forward" in vars(Spy.runner.model.backbone)
    assert len(Spy.runner.train_dataloader.dataset.device_cache) == 16


def test_evaluate_on_gpu_matches_cpu(run):
    on_cpu, on_gpu = (
        evaluate(run / "config.py", run / "best.pth", dict(device=name), work_dir=name)["mAP50"]
        for name in ("cpu", "cuda")
    )
    assert on_gpu == pytest.approx(on_cpu, abs=0.01)


@pytest.mark.parametrize("operation", [torch.conv2d, torch.matmul])
def test_disable_tf32_gives_float32_accuracy(operation, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    torch.manual_seed(0)
    first = torch.randn(4, 256, 64, 64, device="cuda")
    second = torch.randn((256, 256, 1, 1) if operation is torch.conv2d else (64, 64), device="cuda")
    with disable_tf32():
        result = operation(first, second)
    # TF32 rounds each factor to about 2e-4 of its size, and so errs by over 1e-3 here.
    assert (result - operation(first.double(), second.double())).abs().max() < 2e-4
