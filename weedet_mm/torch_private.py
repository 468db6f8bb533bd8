"""Every private name of torch that weedet_mm uses, so that an upgrade breaks one tested module."""

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = [
    "foreach_add_",
    "foreach_lerp",
    "foreach_lerp_",
    "foreach_mul_",
    "is_avx512_bf16_supported",
    "tree_leaves",
    "tree_map_only",
]

foreach_add_, foreach_mul_ = torch._foreach_add_, torch._foreach_mul_
foreach_lerp, foreach_lerp_ = torch._foreach_lerp, torch._foreach_lerp_
is_avx512_bf16_supported = torch.cpu._is_avx512_bf16_supported
