import copy

import pytest
import torch
from torch import nn

from tests.support import build_model
from weedet_mm.evaluation.complexity import fuse_model
from weedet_mm.models import GSConv, MobileViTv3, RevCol, WeightedBiFPN
from weedet_mm.models.layers.mobilevit import SeparableAttention
from weedet_mm.models.necks.bifpn import FusionNode


def build_small_revcol(**kwargs):
    torch.manual_seed(0)
    backbone = RevCol(widen_factor=0.25, deepen_factor=0.33, **kwargs)
    backbone.init_weights()
    return backbone


def run_backward(backbone, image):
    generator = torch.Generator().manual_seed(1)
    outputs = backbone(image)
    sum(
        (output * torch.randn(output.shape, generator=generator)).sum() for output in outputs
    ).backward()


@pytest.mark.parametrize("num_columns", [1, 2, 3])
def test_reversible_backward_matches_standard_gradients_and_buffers(num_columns):
    standard = build_small_revcol(num_columns=num_columns, block_cfg=dict(type="C2fDWR")).double()
    for name, parameter in standard.named_parameters():
        if name.endswith("alpha"):
            parameter.data.uniform_(0.2, 1).mul_(torch.randn_like(parameter).sign())
    reversible = copy.deepcopy(standard)
    reversible.reversible = True
    image = torch.rand(2, 3, 64, 96, dtype=torch.float64)
    for backbone in (standard, reversible):
        run_backward(backbone, image)
    for expected, actual in zip(standard.parameters(), reversible.parameters(), strict=True):
        torch.testing.assert_close(actual.grad, expected.grad, rtol=1e-7, atol=1e-7)
    for expected, actual in zip(standard.buffers(), reversible.buffers(), strict=True):
        assert torch.equal(actual, expected)


def test_reversible_backward_matches_standard_gradients_in_bfloat16():
    gradients = []
    for reversible in (False, True):
        backbone = build_small_revcol(reversible=reversible)
        with torch.autocast("cpu", torch.bfloat16):
            outputs = backbone(torch.rand(4, 3, 96, 96))
        sum((output * torch.randn(output.shape)).sum() for output in outputs).backward()
        gradients.append(torch.cat([p.grad.flatten() for p in backbone.parameters()]))
    assert torch.cosine_similarity(*gradients, dim=0) > 0.99


def test_reversible_memory_is_independent_of_num_columns():
    def measure_saved_bytes(**kwargs):
        storages = {}

        def record_storage(tensor):
            if not isinstance(tensor, nn.Parameter):
                storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(record_storage, lambda tensor: tensor):
            build_small_revcol(**kwargs)(torch.rand(2, 3, 128, 128))
        return sum(storage.nbytes() for storage in storages.values())

    assert measure_saved_bytes(reversible=True) < measure_saved_bytes(reversible=False) / 4
    assert measure_saved_bytes(reversible=True, num_columns=4) == measure_saved_bytes(
        reversible=True
    )


def test_revcol_alpha_is_initialized_to_half_and_clamped_away_from_zero():
    backbone = build_small_revcol()
    alphas = [p for name, p in backbone.named_parameters() if name.endswith("alpha")]
    assert torch.cat(alphas).tolist() == [0.5] * 240
    alphas[0].data[:4] = torch.tensor([0, 1e-5, -1e-5, -0.25])
    backbone(torch.rand(2, 3, 64, 64))
    assert alphas[0][:4].tolist() == pytest.approx([1e-3, 1e-3, -1e-3, -0.25])


def test_gsconv_orders_even_channels_before_odd_channels():
    block = GSConv(4, 8)
    block.dense = nn.Identity()
    block.depthwise.forward = lambda x: x + 4
    assert block(torch.arange(4.0).view(1, 4, 1, 1)).flatten().tolist() == [0, 2, 4, 6, 1, 3, 5, 7]


def test_separable_attention_pools_over_patches_per_position():
    attention, tokens = SeparableAttention(3), torch.randn(1, 3, 4, 5)
    projected = attention.query_key_value(tokens)[0]
    expected = torch.empty(3, 4, 5)
    for position in range(4):
        query, key, value = (
            projected[0, position],
            projected[1:4, position],
            projected[4:, position],
        )
        expected[:, position] = value.relu() * (key @ query.softmax(0))[:, None]
    torch.testing.assert_close(attention(tokens), attention.project(expected[None]))


@pytest.mark.parametrize("shape", [(4, 6), (5, 3)])
def test_mobilevit_fold_inverts_unfold(shape):
    block, local = MobileViTv3(8, 4), torch.randn(2, 4, *shape)
    transformer_inputs = []
    block.transformer.forward = lambda tokens: transformer_inputs.append(tokens) or tokens
    assert torch.equal(block._apply_transformer(local), local)
    assert torch.equal(transformer_inputs[0][:, :, 0], local[:, :, ::2, ::2].flatten(2))


@pytest.mark.parametrize(("fusion", "expected"), [("concat", [2.5, 15, 0]), ("sum", [17.5])])
def test_fusion_node_clips_and_normalizes_weights(fusion, expected):
    node = FusionNode(3, fusion, nn.Identity())
    node.input_weights.data = torch.tensor([1.0, 3, -2])
    fused = node(*torch.tensor([10.0, 20, 30]).view(3, 1, 1, 1, 1))
    assert fused.flatten().tolist() == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("fusion", ["concat", "sum"])
def test_bifpn_with_two_layers_returns_out_channels(fusion):
    neck = WeightedBiFPN([8, 16, 64], [16, 32, 64], fusion=fusion, num_layers=2)
    outputs = neck([torch.rand(2, 8, 8, 8), torch.rand(2, 16, 4, 4), torch.rand(2, 64, 2, 2)])
    assert [tuple(output.shape[1:3]) for output in outputs] == [(16, 8), (32, 4), (64, 2)]
    assert sum(p.numel() for n, p in neck.named_parameters() if "input_weights" in n) == 2 * 9


@pytest.mark.parametrize("config", ["rvdr/rvdr.py", "mbm/mbm.py"])
def test_init_weights_uses_pytorch_default_conv_initialization(config):
    model = build_model(config, 3)
    model.init_weights()
    for name, conv in model.named_modules():
        if isinstance(conv, nn.Conv2d):
            assert conv.weight.abs().max() <= conv.weight[0].numel() ** -0.5 + 1e-6, name


def test_fuse_model_preserves_rvdr_outputs():
    model, image = build_model("rvdr/rvdr.py", 3), torch.rand(2, 3, 64, 64)
    model(image)  # updates the running statistics
    torch.testing.assert_close(fuse_model(model)(image), model.eval()(image), rtol=1e-3, atol=1e-3)
