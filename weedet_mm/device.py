"""Device selection, precision settings and memory transfer."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from weedet_mm.errors import UserError
from weedet_mm.torch_private import is_avx512_bf16_supported

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


def select_device(name: str | int | None) -> torch.device:
    """Select "cpu", "cuda", "cuda:N" or a GPU index. None selects a GPU if one is available."""
    if name is None:
        name = "cuda" if torch.cuda.is_available() else "cpu"
    name = f"cuda:{name}" if str(name).isdigit() else str(name).lower()
    # NVML also counts the GPUs whose driver is too old for CUDA to start.
    gpu_count = torch.cuda.device_count() if name != "cpu" and torch.cuda.is_available() else 0
    gpu_names = [f"cuda:{index}" for index in range(gpu_count)]
    valid_names = ["cpu", *(["cuda"] if gpu_names else []), *gpu_names]
    if name not in valid_names:
        raise UserError(f"There is no device {name!r}. Choose from: {', '.join(valid_names)}.")
    if name in gpu_names:
        torch.cuda.set_device(name)
    return torch.device(name)


def format_device(device: torch.device) -> str:
    """Return the GPU's name, or "CPU" with the thread count."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    thread_count = torch.get_num_threads()
    return f"CPU, {thread_count} thread{'s' * (thread_count > 1)}"


def has_fast_bfloat16(device: torch.device) -> bool:
    """Return whether `device` has native bfloat16. Emulation is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return is_avx512_bf16_supported()


@contextmanager
def disable_tf32() -> Iterator[None]:
    """Run float32 convolutions and matrix products on CUDA in IEEE float32.

    By default cuDNN uses TF32, which has a 10-bit mantissa, on Ampere and later GPUs.
    """
    backends = (torch.backends.cudnn.conv, torch.backends.cuda.matmul)  # type: ignore[attr-defined]
    previous_precisions = [backend.fp32_precision for backend in backends]
    for backend in backends:
        backend.fp32_precision = "ieee"
    try:
        yield
    finally:
        for backend, precision in zip(backends, previous_precisions, strict=True):
            backend.fp32_precision = precision


def keep_freed_memory() -> None:
    """Stop glibc from unmapping each large tensor and page-faulting it in again. Process-wide."""
    if platform.libc_ver()[0] == "glibc":
        for option in (M_TRIM_THRESHOLD, M_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(option, 1 << 30)


def copy_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy `tensor` to `device`, through pinned memory so that CUDA does not synchronize."""
    if tensor.is_cpu and device.type == "cuda":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=tensor.is_cpu)
