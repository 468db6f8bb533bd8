"""Parameter counts and FLOPs, derived independently from the papers' layer descriptions."""

from types import SimpleNamespace

import pytest
import torch
from mmengine.hub import get_config
from torch.utils.flop_counter import FlopCounterMode

from tests.support import build_model, count_fused_complexity, make_blank_batch
from weedet_mm.engine.testing import iter_timed_batches
from weedet_mm.evaluation import complexity
from weedet_mm.registry import MODELS

FC_CHANNELS_KEY = "model.roi_head.bbox_head.fc_out_channels"
ABLATIONS = [
    (["rvdr/baseline"], 12, 3_013_172, 3_007_972, 8.093),
    (["rvdr/revcol"], 12, 2_283_924, 2_278_324, 6.262),
    (["rvdr/slimneck"], 12, 2_481_388, 2_476_044, 7.080),
    (["rvdr/revcol_slimneck"], 12, 1_752_140, 1_746_396, 5.248),
    (["rvdr/revcol_dwr_slimneck", "rvdr/rvdr"], 12, 1_719_548, 1_713_300, 5.150),
    (["mbm/baseline", "mbm/mpdiou"], 1, 11_135_971, 11_125_955, 28.432),
    (["mbm/mobilevit", "mbm/mobilevit_mpdiou"], 1, 11_306_215, 11_295_687, 28.964),
    (["mbm/bifpn", "mbm/bifpn_mpdiou"], 1, 11_201_516, 11_191_500, 28.641),
    (["mbm/mobilevit_bifpn", "mbm/mbm"], 1, 11_371_760, 11_361_232, 29.174),
]


@pytest.mark.parametrize(
    ("name", "num_classes", "params", "fused_params", "gflops"),
    [(name, *counts) for names, *counts in ABLATIONS for name in names],
)
def test_ablation_config_has_documented_complexity_and_loss(
    name, num_classes, params, fused_params, gflops
):
    model = build_model(f"{name}.py", num_classes)
    assert complexity.count_parameters(model) == params
    assert count_fused_complexity(model) == (fused_params, gflops)
    loss = type(model.bbox_head.loss_bbox).__name__
    if name == "rvdr/rvdr":
        assert (loss, model.bbox_head.loss_bbox.ratio) == ("InnerMPDIoULoss", 1.25)
    else:
        assert loss == ("MPDIoULoss" if name.endswith(("mpdiou", "/mbm")) else "SyncFreeIoULoss")


@pytest.mark.parametrize(
    ("scale", "params"),
    dict(n=3_011_027, s=11_135_971, m=25_856_883, l=43_630_595, x=68_153_555).items(),
)
def test_yolov8_scale_has_expected_parameter_count(scale, params):
    assert complexity.count_parameters(build_model(f"yolov8/yolov8{scale}.py", 1)) == params


def test_depthwise_dwr_has_expected_complexity():
    model = build_model("rvdr/rvdr.py", 12, {"model.backbone.block_cfg.depthwise": True})
    assert count_fused_complexity(model) == (1_598_388, 4.835)


@pytest.mark.parametrize(
    ("block", "params"),
    [
        (dict(type="DWR", channels=32), 16_096),
        (dict(type="C2fDWR", in_channels=64, out_channels=64), 26_592),
        (dict(type="GSConv", in_channels=64, out_channels=64, kernel_size=3), 19_360),
        (dict(type="VoVGSCSPC", in_channels=192, out_channels=128), 53_296),
        (dict(type="MobileViTv3", channels=128, dim=64), 85_122),
    ],
)
def test_block_has_expected_parameter_count(block, params):
    assert complexity.count_parameters(MODELS.build(block)) == params


def test_count_gflops_returns_twice_the_multiply_adds():
    model = build_model("yolov8/yolov8n.py", 12).eval()
    model.init_weights()
    assert round(complexity.count_gflops(model, make_blank_batch(640)), 3) == 8.093


@pytest.mark.parametrize(
    ("config", "overrides"),
    [("mbm/mbm.py", {}), ("comparison/faster_rcnn.py", {FC_CHANNELS_KEY: 8})],
)
def test_count_gflops_matches_pytorch_flop_counter(config, overrides):
    model = build_model(config, 3, overrides, size=64).eval()
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        model.test_step(make_blank_batch(64))
    assert complexity.count_gflops(model, make_blank_batch(64)) == counter.get_total_flops() / 1e9


def test_yolov8n_predictions_match_mmyolo():
    upstream_cfg = get_config("mmyolo::yolov8/yolov8_n_syncbn_fast_8xb16-500e_coco.py")
    upstream_model, model = (
        MODELS.build(upstream_cfg.model).eval(),
        build_model("yolov8/yolov8n.py", 80).eval(),
    )
    model.load_state_dict(upstream_model.state_dict())
    image = torch.rand(1, 3, 64, 96)
    meta = dict(batch_img_metas=[dict(ori_shape=(64, 96), scale_factor=(1, 1))], cfg=model.test_cfg)
    (expected,), (actual,) = (
        m.bbox_head.predict_by_feat(*m(image), **meta) for m in (upstream_model, model)
    )
    assert len(expected) > 0
    torch.testing.assert_close(actual.bboxes, expected.bboxes, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("limit", "median"),
    [({}, 13.5), (dict(time_limit_seconds=1), 6), (dict(time_limit_seconds=49), 7)],
)
def test_measure_latency_returns_median_after_warmup(limit, median, monkeypatch):
    """The nth call takes n seconds."""
    calls = []

    def run_test_step(batch):
        calls.append(len(calls) + 1)
        return [SimpleNamespace(pred_instances=SimpleNamespace(bboxes=torch.zeros(0, 4)))]

    monkeypatch.setattr(complexity, "time", SimpleNamespace(perf_counter=lambda: sum(calls)))
    model = SimpleNamespace(test_step=run_test_step)
    assert complexity.measure_latency_ms(model, [{}] * 20, **limit) == 1000 * median


@pytest.mark.parametrize("num_images", [1, 3, 100])
def test_first_timed_batches_cover_each_third_of_the_split(num_images):
    timed_indices = [
        batch["index"][0]
        for batch in iter_timed_batches([dict(index=i) for i in range(num_images)])
    ]
    thirds = {3 * index // num_images for index in timed_indices[: complexity.MIN_TIMED_IMAGES]}
    assert (len(timed_indices), thirds) == (20, set(range(min(num_images, 3))))
