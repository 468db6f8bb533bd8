import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mmdet.structures.bbox import HorizontalBoxes

from weedet_mm.datasets.samplers import RareClassSampler
from weedet_mm.datasets.transforms.batch_augment import BatchAugment
from weedet_mm.engine.optimizers.muon import MuonAdamW, orthogonalize


class LabelDataset(list):
    def get_cat_ids(self, index):
        return self[index]


@given(st.integers(0, 10**6), st.integers(1, 12), st.integers(1, 12))
def test_orthogonalise_keeps_singular_vectors_and_equalizes_singular_values(seed, rows, columns):
    torch.manual_seed(seed)
    left, values, right = torch.linalg.svd(torch.randn(2, rows, columns), full_matrices=False)
    matrices = left * torch.empty_like(values).uniform_(1, 20)[:, None] @ right
    equalized = left.mT @ orthogonalize(matrices) @ right.mT
    identity = torch.eye(min(rows, columns)).expand_as(equalized)
    torch.testing.assert_close(equalized, identity, rtol=0, atol=0.35)


@pytest.mark.parametrize("shape", [(32, 32), (32, 288), (288, 32)])
@pytest.mark.parametrize("decades", [0, 3, 12])
def test_orthogonalise_in_float32_applies_the_quintic_to_each_singular_value(
    shape, decades, monkeypatch
):
    monkeypatch.setattr("weedet_mm.engine.optimizers.muon.has_fast_bfloat16", lambda device: False)
    torch.manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(shape).double(), full_matrices=False)
    values = torch.logspace(0, -decades, 32).double()
    matrix, values = left * values @ right, values / values.norm()
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    error = orthogonalize(matrix.float()[None])[0] - left * values @ right
    assert error.norm() < 1e-3 * values.norm()


def test_muon_adamw_matches_pytorch_muon_and_adamw():
    torch.manual_seed(0)
    convs = [torch.nn.Conv2d(4, 8, 3).to(memory_format=torch.channels_last) for _ in range(2)]
    parameters = [p for conv in convs for p in conv.parameters()]
    references = [p.detach().clone().reshape(8, -1).squeeze(1).requires_grad_() for p in parameters]
    initial, options = [p.detach().clone() for p in references], dict(lr=0.01, weight_decay=0.5)
    optimizers = [
        MuonAdamW(parameters, **options),
        torch.optim.Muon(references[::2], momentum=0.9, adjust_lr_fn="match_rms_adamw", **options),
        torch.optim.AdamW(references[1::2], **options),
    ]
    for _ in range(4):
        for parameter, reference in zip(parameters, references, strict=True):
            parameter.grad = torch.randn_like(parameter)
            reference.grad = parameter.grad.reshape(reference.shape).clone()
        for optimizer in optimizers:
            optimizer.step()
    for parameter, reference, before in zip(parameters, references, initial, strict=True):
        assert (parameter.reshape(reference.shape) - reference).norm() < 0.03 * (
            reference - before
        ).norm()


def test_rare_class_sampler_weights_by_square_root_of_rarity_up_to_max_weight():
    # 360 boxes of class 0, 40 of class 1 and one of class 2: weights 1, 3 and 4 rather than 19.
    dataset = LabelDataset([[0] * 9] * 40 + [[1]] * 40 + [[2], []])
    sampler, counts = RareClassSampler(dataset, seed=0), np.zeros(82)
    expected = np.array([1] * 40 + [3] * 40 + [4, 1]) * 82 / 165
    for epoch in range(200):
        sampler.set_epoch(epoch)
        epoch_counts = np.bincount(list(sampler), minlength=82)
        assert epoch_counts.sum() == 82
        assert (abs(epoch_counts - expected) < 1).all()
        counts += epoch_counts
    assert counts / 200 == pytest.approx(expected, abs=0.13)


def test_rare_class_sampler_only_shuffles_a_balanced_dataset():
    indices = list(RareClassSampler(LabelDataset([[0], [1], []] * 9), seed=3))
    assert sorted(indices) == [*range(27)] != indices
    assert list(RareClassSampler(LabelDataset([[0]] * 5), seed=3, shuffle=False)) == [*range(5)]


def test_object_centred_crops_choose_each_class_equally_often():
    np.random.seed(0)
    torch.manual_seed(0)
    boxes = np.array([[2, 2, 8, 8]] + [[56, 56, 62, 62]] * 9, np.float32)
    result = dict(
        img=np.zeros((64, 64, 3), np.uint8),
        gt_bboxes=HorizontalBoxes(boxes),
        gt_bboxes_labels=np.array([1] + [0] * 9),
    )
    rows = BatchAugment(64, aim_below=0.1, zoom=0)([result] * 1000, 4, torch.device("cpu")).boxes
    crop_count, weed_count = np.bincount(rows[:, 1].long())
    assert crop_count / 9 + weed_count == 1000  # no crop is large enough for both classes
    assert weed_count == pytest.approx(500, abs=50)


@pytest.mark.parametrize("boxes", [[[9, 9, 40, 40]], []])
def test_batch_augment_ignores_aim_below_for_large_objects_and_background(boxes):
    result = dict(
        img=np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8),
        gt_bboxes=HorizontalBoxes(np.array(boxes, np.float32).reshape(-1, 4)),
        gt_bboxes_labels=np.zeros(len(boxes), int),
    )
    images = []
    for aim_below in (0, 0.4):
        torch.manual_seed(0)
        images.append(BatchAugment(64, aim_below)([result] * 8, 4, torch.device("cpu")).images)
    assert torch.equal(*images)
