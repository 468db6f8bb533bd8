"""Model complexity: parameter count, FLOPs and latency."""

import copy
import math
import re
import statistics
import time
from collections.abc import Iterable
from itertools import chain
from typing import Any

import torch
from mmcv.cnn import ConvModule, fuse_conv_bn
from mmdet.models import ResNet
from mmyolo.models.layers import RepVGGBlock
from torch import nn
from torch.nn.utils import fuse_conv_bn_eval
from torch.overrides import TorchFunctionMode

MIN_TIMED_IMAGES = 5
# Matches the name of every torch function that `FlopCounterMode` may count.
COUNTED_FUNCTIONS = re.compile("conv|linear|mm|matmul|einsum|tensordot|attention|rnn|lstm|gru")


def count_parameters(model: nn.Module) -> int:
    """Count the elements of all parameters, frozen ones included."""
    return sum(parameter.numel() for parameter in model.parameters())


def fuse_model(model: nn.Module) -> nn.Module:
    """Return a copy for inference, with BatchNorm and RepVGG branches fused into the convs."""
    fused_model = copy.deepcopy(model).eval()
    for block in list(fused_model.modules()):
        if isinstance(block, RepVGGBlock):
            block.switch_to_deploy()
        elif isinstance(block, ResNet):
            fuse_conv_bn(block)
    for block in list(fused_model.modules()):
        if (
            isinstance(block, ConvModule)
            and isinstance(block.norm, nn.BatchNorm2d)
            and block.order[:2] == ("conv", "norm")
        ):
            block.conv = fuse_conv_bn_eval(block.conv, block.norm)
            setattr(block, block.norm_name, nn.Identity())
    return fused_model


class _ConvNetFlopCounter(TorchFunctionMode):
    """Gives `FlopCounterMode`'s count for a CNN, without its slow import of `torch._dynamo`."""

    flops = 0
    is_complete = True  # False once the model calls a function that has no formula here

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output, name = func(*args, **kwargs or {}), func.__name__
        if name in ("conv2d", "linear") and len(args) > 1:
            self.flops += 2 * output.numel() * args[1][0].numel()
        elif name == "matmul" and len(args) > 1 and args[1].ndim > 1:
            self.flops += 2 * output.numel() * args[0].size(-1)
        elif COUNTED_FUNCTIONS.search(name):
            self.is_complete = False
        return output


@torch.no_grad()
def count_gflops(model: Any, batch: dict[str, Any]) -> float:
    """Count 2 x the multiply-adds of convs and matrix products for a `batch` of one image.

    OpenMMLab's counter reports half of this.
    """
    with _ConvNetFlopCounter() as counter:
        model.test_step(copy.deepcopy(batch))
    if counter.is_complete:
        return counter.flops / 1e9
    from torch.utils.flop_counter import FlopCounterMode  # imports Triton

    with FlopCounterMode(display=False) as general_counter:
        model.test_step(copy.deepcopy(batch))
    return general_counter.get_total_flops() / 1e9


@torch.no_grad()
def measure_latency_ms(
    model: Any,
    batches: Iterable[dict[str, Any]],
    warmup_runs: int = 3,
    time_limit_seconds: float = math.inf,
) -> float:
    """Return the median time from a letterboxed image to its boxes, NMS included.

    Each of `batches` holds one image. Timing stops early after `time_limit_seconds` in total.
    """
    durations, remaining = [], iter(batches)
    for batch in chain([next(remaining)] * (warmup_runs + 1), remaining):
        start = time.perf_counter()
        (result,) = model.test_step(batch)
        result.pred_instances.bboxes.cpu()  # synchronizes with the GPU
        durations.append(time.perf_counter() - start)
        timed_durations = durations[warmup_runs:]
        if len(timed_durations) >= MIN_TIMED_IMAGES and sum(timed_durations) >= time_limit_seconds:
            break
    return 1000 * statistics.median(timed_durations)
