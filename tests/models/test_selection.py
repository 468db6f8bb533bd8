import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support import build_model
from weedet_mm.models.dense_heads import yolov8_head
from weedet_mm.models.dense_heads.selection import supports_test_cfg

IMG_METAS = [
    dict(ori_shape=(64, 96), scale_factor=(1, 1)),
    dict(ori_shape=(100, 300), scale_factor=(0.3, 0.32), pad_param=(5, 27, 3, 3)),
]


@pytest.fixture(scope="module")
def head():
    return build_model("yolov8/yolov8n.py", 3).bbox_head.eval()


@given(
    seed=st.integers(0, 99),
    score_thr=st.sampled_from([0.001, 0.8, 1.0]),
    nms_pre=st.sampled_from([20, 30000]),
    max_per_img=st.sampled_from([5, 300]),
)
def test_select_detections_matches_mmyolo(head, seed, score_thr, nms_pre, max_per_img):
    torch.manual_seed(seed)
    head_outputs = [[torch.randn(2, c, 64 // s, 96 // s) for s in (8, 16, 32)] for c in (3, 64)]
    cfg = head.test_cfg.copy()
    cfg.update(score_thr=score_thr, nms_pre=nms_pre, max_per_img=max_per_img)
    assert supports_test_cfg(cfg)
    batched_results = head.predict_by_feat(*head_outputs, batch_img_metas=IMG_METAS, cfg=cfg)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(yolov8_head, "supports_test_cfg", lambda cfg: False)
        upstream_results = head.predict_by_feat(*head_outputs, batch_img_metas=IMG_METAS, cfg=cfg)
    for actual, expected in zip(batched_results, upstream_results, strict=True):
        assert actual.labels.tolist() == expected.labels.tolist()
        torch.testing.assert_close(actual.scores, expected.scores)
        torch.testing.assert_close(actual.bboxes, expected.bboxes, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    "overrides",
    [
        dict(multi_label=True),
        dict(min_bbox_size=4),
        dict(nms=dict(type="nms", iou_threshold=0.7, class_agnostic=True)),
    ],
)
def test_supports_test_cfg_is_false_for_other_options(head, overrides):
    assert not supports_test_cfg(dict(head.test_cfg) | overrides)
