"""Several processes on one run, started by torchrun."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from mmengine import dist

from weedet_mm.device import select_device
from weedet_mm.errors import UserError


@contextmanager
def init_distributed(launcher: str, device_name: str | int | None) -> Iterator[torch.device]:
    """Join the other processes, if any, and yield this one's device. Only rank 0 logs."""
    if launcher not in ("none", "pytorch"):
        raise UserError(f"There is no launcher {launcher!r}. Choose from: none, pytorch.")
    device = select_device(device_name)
    if launcher == "none":
        yield device
        return
    if "LOCAL_RANK" not in os.environ:
        raise UserError("--launcher pytorch needs torchrun, as in tools/dist_train.sh.")
    if device.index is not None:
        raise UserError("Each process takes its own GPU. Choose them with CUDA_VISIBLE_DEVICES.")
    if device.type == "cuda":
        device = select_device(os.environ["LOCAL_RANK"])
    # MMEngine's own `init_dist` cannot start without a GPU.
    torch.distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    logger = logging.getLogger("weedet_mm")
    level = logger.level
    logger.setLevel(level if dist.is_main_process() else logging.ERROR)
    try:
        yield device
        torch.distributed.destroy_process_group()  # after an error it would wait for the others
    finally:
        logger.setLevel(level)


def broadcast_from_main[Value](value: Value) -> Value:
    """Return rank 0's `value`. Only its machine need hold the run's files."""
    values = [value]
    dist.broadcast_object_list(values)
    return values[0]


def validate_same_on_all_ranks(fingerprint: object) -> None:
    """Raise unless every rank passes an equal `fingerprint` of its dataset."""
    if any(other != fingerprint for other in dist.all_gather_object(fingerprint)):
        raise UserError("The machines hold different images or labels. Give each the same data.")
