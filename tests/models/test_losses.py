import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mmdet.models.task_modules import MlvlPointGenerator
from mmyolo.models import BatchTaskAlignedAssigner, YOLOv8Head
from mmyolo.models.task_modules.assigners.utils import select_candidates_in_gts
from torchvision.ops import box_iou

from tests.spy import Spy, make_spy_overrides
from tests.support import YOLOV8N, build_model, make_training_overrides
from weedet_mm.config.resolver import resolve_model
from weedet_mm.engine import load_config, train
from weedet_mm.errors import UserError
from weedet_mm.models import InnerMPDIoULoss, MPDIoULoss, SparseTaskAlignedAssigner
from weedet_mm.models.losses.mpdiou import mpdiou_loss
from weedet_mm.registry import MODELS

# Prediction, target, input size, and the losses at ratios 1, 1.25 and 0.71.
WORKED_EXAMPLES = [
    ((100, 100, 200, 200), (120, 110, 220, 230), (640, 640), (0.515711, 0.442356, 0.637602)),
    ((100, 100, 300, 200), (150, 125, 250, 175), (640, 640), (0.757629, 0.757629, 0.757629)),
    ((0, 0, 100, 100), (110, 0, 210, 100), (640, 640), (1.029541, 0.965711, 1.029541)),
    ((0, 0, 32, 32), (400, 300, 464, 364), (640, 384), (1.981675, 1.981675, 1.981675)),
]
LOSSES = [
    MPDIoULoss(loss_weight=1),
    InnerMPDIoULoss(1.25, loss_weight=1),
    InnerMPDIoULoss(0.71, loss_weight=1),
]
box_strategy = st.tuples(*[st.integers(0, 300)] * 2, *[st.integers(1, 300)] * 2).map(
    lambda b: torch.tensor([[b[0], b[1], b[0] + b[2], b[1] + b[3]]], dtype=torch.float32)
)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(("pred", "target", "size", "expected"), WORKED_EXAMPLES)
def test_mpdiou_losses_match_worked_examples(pred, target, size, expected, dtype):
    pair = torch.tensor([[pred], [target]], dtype=dtype)
    actual = [loss(*pair, input_size=size).item() for loss in LOSSES]
    assert actual == pytest.approx(expected, abs=2e-6)


@pytest.mark.parametrize("level", [0, 1, 2])
@pytest.mark.parametrize(("pred", "target", "size", "expected"), WORKED_EXAMPLES)
def test_head_box_loss_matches_worked_examples_at_every_stride(pred, target, size, expected, level):
    head = build_model("rvdr/rvdr.py", 1).bbox_head
    map_sizes = [(size[1] // stride, size[0] // stride) for stride in (8, 16, 32)]
    cls_logits = [torch.zeros(1, 1, *shape) for shape in map_sizes]
    box_logits = [torch.zeros(1, 64, *shape) for shape in map_sizes]
    stride = 8 << level
    column, row = ((pred[axis] + pred[axis + 2]) // 2 // stride for axis in (0, 1))
    point = (torch.tensor([column, row] * 2) + 0.5) * stride
    distances = (torch.tensor(pred) - point).abs() / stride
    probabilities = (1 - (torch.arange(16) - distances[:, None]).abs()).clamp(min=0)
    box_logits[level][0, :, row, column] = probabilities.log().clamp(min=-50).flatten()

    is_positive = torch.zeros(1, sum(h * w for h, w in map_sizes), dtype=torch.bool)
    is_positive[
        0, sum(h * w for h, w in map_sizes[:level]) + row * map_sizes[level][1] + column
    ] = True
    head.assigner.forward = lambda *_: dict(
        assigned_bboxes=is_positive[..., None] * torch.tensor(target).float(),
        assigned_scores=is_positive[..., None].float(),
        fg_mask_pre_prior=is_positive,
    )
    for loss, value in zip(LOSSES, expected, strict=True):
        head.loss_bbox = loss
        losses = head.loss_by_feat(cls_logits, box_logits, torch.tensor([[0.0, 0, *target]]), [{}])
        assert losses["loss_bbox"].item() == pytest.approx(value, abs=1e-5)


@given(box_strategy, box_strategy)
def test_mpdiou_is_one_minus_iou_plus_corner_distance(pred, target):
    expected = 1 - box_iou(pred, target)[0] + (pred - target).square().sum() / (640**2 + 480**2)
    torch.testing.assert_close(mpdiou_loss(pred, target, (640, 480)), expected)


@given(box_strategy, st.floats(0.5, 1.5))
def test_mpdiou_is_zero_for_identical_boxes(box, ratio):
    assert mpdiou_loss(box, box, (640, 640), ratio).item() == pytest.approx(0, abs=1e-3)


class DenseInsideBoxAssigner(BatchTaskAlignedAssigner):
    """MMYOLO's assigner, with the one documented change."""

    def get_pos_mask(self, pred_bboxes, pred_scores, priors, gt_labels, gt_bboxes, *args):
        mask, alignment, overlaps = super().get_pos_mask(
            pred_bboxes, pred_scores, priors, gt_labels, gt_bboxes, *args
        )
        inside = select_candidates_in_gts(priors, gt_bboxes)
        return mask * (alignment > 0), alignment, overlaps * inside


@given(st.integers(0, 10**6), st.integers(0, 12))
def test_sparse_assigner_matches_dense_assigner(seed, count):
    torch.manual_seed(seed)
    grids = MlvlPointGenerator([8, 16]).grid_priors(
        [(10, 12), (5, 6)], device="cpu", with_stride=True
    )
    priors = torch.cat(grids)
    distances = 4 + 25 * torch.rand(2, len(priors), 4)
    pred = torch.cat(
        [priors[:, :2] - distances[..., :2], priors[:, :2] + distances[..., 2:]], dim=-1
    )
    top_left = 70 * torch.rand(2, count, 2)
    is_valid = (torch.rand(2, count, 1) < 0.8).float()
    gt_bboxes = (
        torch.cat([top_left, top_left + 3 + 50 * torch.rand(2, count, 2)], dim=-1) * is_valid
    )
    inputs = (
        pred,
        torch.rand(2, len(priors), 3),
        priors,
        torch.randint(3, is_valid.shape),
        gt_bboxes,
        is_valid,
    )
    kwargs = dict(num_classes=3, topk=10, alpha=0.5, beta=6.0, eps=1e-9, use_ciou=True)
    expected, actual = (
        assigner_class(**kwargs)(*inputs)
        for assigner_class in (DenseInsideBoxAssigner, SparseTaskAlignedAssigner)
    )
    is_positive = actual["fg_mask_pre_prior"]
    assert torch.equal(is_positive, expected["fg_mask_pre_prior"].bool())
    torch.testing.assert_close(actual["assigned_scores"], expected["assigned_scores"])
    assert torch.equal(
        actual["assigned_bboxes"][is_positive], expected["assigned_bboxes"][is_positive]
    )


def test_head_matches_mmyolo_losses_and_gradients():
    model = load_config(
        YOLOV8N, {"model.train_cfg.assigner.type": "BatchTaskAlignedAssigner"}
    ).model
    resolve_model(model, 3, 640)
    head_cfg = dict(model.bbox_head, train_cfg=model.train_cfg)
    pixel_head, upstream_head = (
        MODELS.build(head_cfg),
        MODELS.build(dict(head_cfg, type=YOLOv8Head)),
    )
    upstream_head.load_state_dict(pixel_head.state_dict())
    features = [torch.randn(2, 64 << level, 16 >> level, 16 >> level) for level in range(3)]
    bboxes_labels = torch.tensor(
        [[0, 1, 10, 20, 90, 110], [1, 0, 5, 5, 120, 70], [1, 2, 60, 50, 125, 125.0]]
    )
    results = []
    for head in (pixel_head, upstream_head):
        losses = head.loss(features, dict(bboxes_labels=bboxes_labels, img_metas=[{}] * 2))
        sum(losses.values()).backward()
        results.append((losses, [parameter.grad for parameter in head.parameters()]))
    assert results[1][0]["loss_bbox"] > 0
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)


@MODELS.register_module()
class HardCodedLoss(torch.nn.Module):
    """An L1 box loss with no `reduction` to set."""

    def __init__(self, is_mean, is_weighted):
        super().__init__()
        self.is_mean, self.is_weighted = is_mean, is_weighted

    def forward(self, pred, target, weight):
        losses = (pred - target).abs().sum(dim=-1) * (weight if self.is_weighted else 1)
        return losses.mean() if self.is_mean else losses.sum()


def compute_head_losses(head):
    torch.manual_seed(0)
    cls_logits, box_logits = (
        [torch.randn(1, channels, 8 >> level, 8 >> level) for level in range(3)]
        for channels in (1, 64)
    )
    return head.loss_by_feat(cls_logits, box_logits, torch.tensor([[0.0, 0, 4, 4, 60, 60]]), [{}])


@pytest.mark.parametrize(
    "overrides",
    [
        {"loss_bbox.reduction": "mean"},
        {"loss_bbox.reduction": "none"},
        {"loss_bbox": dict(_delete_=True, type="mmdet.CIoULoss", loss_weight=7.5)},
        {"loss_cls.reduction": "mean", "loss_dfl.reduction": "mean"},
    ],
)
def test_head_losses_are_independent_of_configured_reduction(overrides):
    overrides = {f"model.bbox_head.{key}": value for key, value in overrides.items()}
    default_head, head = (build_model(YOLOV8N, 1, changes).bbox_head for changes in ({}, overrides))
    head.validate_losses()
    expected = compute_head_losses(default_head)
    assert expected["loss_bbox"] > 1
    torch.testing.assert_close(compute_head_losses(head), expected, rtol=1e-3, atol=0)


def test_train_sets_sum_reduction_on_upstream_head(field):
    overrides = {
        "model.bbox_head.type": "YOLOv8Head",
        "model.bbox_head.loss_bbox.reduction": "mean",
    }
    overrides["model.train_cfg.assigner.type"] = "BatchTaskAlignedAssigner"
    train(YOLOV8N, make_spy_overrides(field, **overrides))
    assert Spy.runner.model.bbox_head.loss_bbox.reduction == "sum"


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (dict(type="HardCodedLoss", is_mean=True, is_weighted=True), "returns 11 for one anchor"),
        (dict(type="HardCodedLoss", is_mean=False, is_weighted=False), "44 for one anchor and 66"),
        (dict(type="mmdet.L1Loss"), "fails on the head's inputs"),
        (dict(type="SyncFreeIoULoss"), "bbox_format must be 'xyxy', got 'xywh'"),
    ],
)
def test_train_rejects_incompatible_box_loss(field, loss, message):
    overrides = make_training_overrides(
        field, **{"model.bbox_head.loss_bbox": dict(loss, _delete_=True)}
    )
    with pytest.raises(UserError, match=message):
        train(YOLOV8N, overrides)
