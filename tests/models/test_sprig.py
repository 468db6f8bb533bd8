"""Sprig's modules, compared with a list of its layers and with upstream blocks."""

import pytest
import torch
from mmdet.models.backbones.resnet import BasicBlock

from tests.support import build_model, count_fused_complexity
from weedet_mm.models.backbones.sprig_net import ResidualPair
from weedet_mm.models.layers.common import BATCH_NORM, RELU
from weedet_mm.registry import MODELS


def iter_conv_specs(stem, level_channels, branch, num_classes):
    """Yield each conv's input channels, output channels, kernel size and output stride."""
    fine, middle, coarse = level_channels
    levels = [(fine, 8), (middle, 16), (coarse, 32)]
    yield 3, stem, 4, 4
    for in_channels, (channels, stride), depth in zip(
        (stem, fine, middle), levels, (1, 2, 1), strict=True
    ):
        yield in_channels, channels, 3, stride
        yield from [(channels, channels, 3, stride)] * 2 * depth
        yield from [(channels, branch, 3, stride)] * 2
        yield from [(branch, num_classes, 1, stride), (branch, 64, 1, stride)]
    yield from [(coarse, coarse // 2, 1, 32), (2 * coarse, coarse, 1, 32)]
    yield from [(coarse, middle, 1, 32), (middle, middle, 3, 16)]
    yield from [(middle, fine, 1, 16), (fine, fine, 3, 8)]
    yield from [(fine, middle, 3, 16), (middle, middle, 3, 16)]
    yield from [(middle, coarse, 3, 32), (coarse, coarse, 3, 32)]


@pytest.mark.parametrize(
    ("name", "architecture"),
    [("sprig", (32, (32, 64, 128), 32)), ("sprig_l", (32, (48, 96, 192), 48))],
)
def test_sprig_complexity_matches_layer_list(name, architecture):
    layers = list(iter_conv_specs(*architecture, num_classes=12))
    params = sum(
        (inputs * kernel_size**2 + 1) * outputs for inputs, outputs, kernel_size, _ in layers
    )
    flops = sum(
        2 * i * o * kernel_size**2 * (640 // stride) ** 2 for i, o, kernel_size, stride in layers
    )
    assert count_fused_complexity(build_model(f"sprig/{name}.py", 12)) == (
        params,
        round(flops / 1e9, 3),
    )


def test_residual_pair_matches_resnet_basic_block():
    block, upstream_block = ResidualPair(8, BATCH_NORM, RELU), BasicBlock(8, 8, norm_cfg=BATCH_NORM)
    block.load_state_dict(
        dict(zip(block.state_dict(), upstream_block.state_dict().values(), strict=True))
    )
    x = torch.randn(2, 8, 5, 7)
    torch.testing.assert_close(block(x), upstream_block(x))


def test_sum_pafpn_outputs_depend_on_every_input():
    neck = MODELS.build(dict(type="SumPAFPN", in_channels=[8, 16, 32]))
    inputs = [torch.randn(2, 8 << n, 8 >> n, 12 >> n, requires_grad=True) for n in range(3)]
    for output, feature in zip(neck(inputs), inputs, strict=True):
        assert output.shape == feature.shape
        gradients = torch.autograd.grad(output.square().sum(), inputs, retain_graph=True)
        assert all(gradient.any() for gradient in gradients)


def test_sprig_net_rejects_channels_that_do_not_match_depths():
    with pytest.raises(ValueError, match="channels must have 3 values"):
        MODELS.build(dict(type="SprigNet", channels=[32, 64], depths=[1, 1]))
