"""Let `inference_detector` take image paths and arrays in any order.

Given an array, `inference_detector` replaces the loading transform in the model's config, and every
later call with a path then fails.
"""

from copy import deepcopy
from typing import Any

from weedet_mm.upstream.strict_loading import patch_init_detector


def patch_inference(module: Any) -> None:
    """Copy the test pipeline for each call, and make `init_detector` load strictly."""
    get_pipeline = module.get_test_pipeline_cfg
    module.get_test_pipeline_cfg = lambda cfg: deepcopy(get_pipeline(cfg))
    patch_init_detector(module)
