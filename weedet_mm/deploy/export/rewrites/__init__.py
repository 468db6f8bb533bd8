"""Graph rewrites that keep a fused model's outputs and make backends run it faster."""

from collections.abc import Callable
from typing import Any

from weedet_mm.deploy.export.rewrites.blocks import (
    pool_before_keys,
    remove_concatenations,
    remove_splits,
)
from weedet_mm.deploy.export.rewrites.necks import fold_fusion_weights, upsample_after_convs
from weedet_mm.deploy.export.rewrites.shuffles import remove_shuffles

Rewrite = Callable[[Any], None]

# In this order, since each hides layers that those before it look for.
REWRITES = (
    remove_shuffles,
    fold_fusion_weights,
    pool_before_keys,
    remove_splits,
    remove_concatenations,
    upsample_after_convs,
)
NCNN_REWRITES = (remove_shuffles, upsample_after_convs)  # the others do not make it faster
