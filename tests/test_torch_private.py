import torch

from weedet_mm import torch_private


def test_private_torch_functions_behave_as_expected():
    tree = dict(first=[torch.zeros(2), "text"], second=torch.ones(2))
    doubled = torch_private.tree_map_only(torch.Tensor, lambda tensor: 2 * tensor, tree)
    zeros, text, twos = torch_private.tree_leaves(doubled)
    torch_private.foreach_lerp_([zeros], [twos], 0.25)
    assert (zeros.tolist(), text) == ([0.5, 0.5], "text")
    torch_private.foreach_mul_([zeros], 4)
    torch_private.foreach_add_([zeros], [twos], alpha=2)
    assert torch_private.foreach_lerp([zeros], [twos], 0.5)[0].tolist() == [4, 4]
    assert torch_private.is_avx512_bf16_supported() in (True, False)
