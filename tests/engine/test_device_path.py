"""The GPU code path, as far as a CPU can test it."""

import pytest
import torch
from mmengine.optim import build_optim_wrapper
from mmyolo.models import ExpMomentumEMA

from tests.spy import assert_same_state, make_spy_overrides
from tests.support import CONFIGS, YOLOV8N, build_model, make_training_overrides
from weedet_mm.data.synthetic import CLASSES
from weedet_mm.datasets.transforms.batch_augment import BatchAugment
from weedet_mm.datasets.transforms.formatting import pack_batch
from weedet_mm.datasets.weed_dataset import WeedDataset
from weedet_mm.engine import AugmentedTrainLoop, FusedExpMomentumEMA, load_config, train
from weedet_mm.engine.hooks import cuda_graph_hook

CPU, META = torch.device("cpu"), torch.device("meta")


@pytest.mark.parametrize("config", ["yolov8/yolov8n.py", "rvdr/rvdr.py", "mbm/mbm.py"])
def test_train_step_never_reads_values_from_the_device(config, field):
    # A meta tensor has no values, so any `.item()`, mask or value-dependent shape would raise.
    model, cfg = build_model(config, 3).to(META), load_config(CONFIGS / config)
    cfg.optim_wrapper.precision = "float32"
    wrapper = build_optim_wrapper(model, cfg.optim_wrapper)
    results = WeedDataset(str(field), "train", 64, dict(classes=CLASSES)).__getitems__([*range(8)])
    batch = BatchAugment(64, aim_below=1)(results, 4, META)
    assert len(batch.boxes)
    losses = model.train_step(pack_batch(batch, model.data_preprocessor), wrapper)
    assert losses["loss"].is_meta


def test_device_cache_gives_the_same_weights_as_streaming(field, monkeypatch):
    streamed, cached_indices = (
        train(YOLOV8N, make_training_overrides(field, work_dir="streamed")),
        [],
    )

    def cache_ten_samples(loop):
        loop.dataloader.dataset.cache_on_device(CPU, 10.5 * 64 * 64 * 3)
        cached_indices.extend(loop.dataloader.dataset.device_cache)

    monkeypatch.setattr(AugmentedTrainLoop, "_cache_images_on_gpu", cache_ten_samples)
    mixed = train(YOLOV8N, make_training_overrides(field, cache_gb=0))
    assert len(cached_indices) == 10
    assert_same_state(streamed, mixed)


def test_cache_on_device_skips_a_dataset_with_transforms(field):
    flip = [dict(type="mmdet.RandomFlip", prob=1.0)]
    dataset = WeedDataset(str(field), "train", 64, dict(classes=CLASSES), flip)
    dataset.cache_on_device(CPU, 1e9)
    assert dataset[0]["flip"]


def test_cuda_graph_hook_replays_only_full_batches_and_changes_no_weight(field, monkeypatch):
    replays = []

    def make_graphed_callables_stub(modules, samples, allow_unused_input):
        for module, sample in zip(modules, samples, strict=True):
            module(*sample)  # a warm-up pass, which updates BatchNorm's statistics
        eager = modules[0].forward
        modules[0].forward = lambda x: replays.append(len(x)) or eager(x)

    monkeypatch.setattr(torch.cuda, "make_graphed_callables", make_graphed_callables_stub)
    monkeypatch.setattr(cuda_graph_hook, "can_capture", lambda device: True)
    # The momentum stops changing at step 4, in the second epoch; the third is captured.
    overrides = make_spy_overrides(
        field, epochs=3, batch=6, **{"default_hooks.norm_warmup.share": 10}
    )
    runs = [
        train(YOLOV8N, overrides | dict(cuda_graphs=enabled, work_dir=str(enabled)))
        for enabled in (True, False)
    ]
    assert replays == [6, 6]
    assert_same_state(*runs)


def test_fused_ema_matches_mmyolo_ema():
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 1), torch.nn.BatchNorm2d(4))
    fused = FusedExpMomentumEMA(model, momentum=0.01, gamma=3)
    upstream = ExpMomentumEMA(model, momentum=0.01, gamma=3, update_buffers=True)
    for _ in range(9):
        model(torch.randn(2, 3, 4, 4))
        model[0].weight.data += torch.randn(4, 3, 1, 1)
        for ema in (fused, upstream):
            ema.update_parameters(model)
    torch.testing.assert_close(fused.state_dict(), upstream.state_dict())
    assert not torch.allclose(fused.module[0].weight, model[0].weight)
