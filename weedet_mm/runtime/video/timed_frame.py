"""The frame and the error that every video source gives."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import SupportsFloat

import numpy as np

from weedet_mm.errors import UserError

DEFAULT_FPS, MAX_FPS = 25, 1000


class VideoError(UserError):
    """A video or camera cannot be opened, was disconnected, or lost frames."""


ErrorHandler = Callable[[VideoError], object]


@dataclass(frozen=True)
class TimedFrame:
    """A video frame with its index and timestamp."""

    image: np.ndarray  # BGR, rotated for display
    index: int  # counts lost and dropped frames too
    time: float  # in seconds: a file's timestamp, or when a live frame arrived
    fps: float  # nominal
    is_live: bool = False


def normalize_fps(declared_fps: SupportsFloat | None) -> float:
    """Return `declared_fps`, or `DEFAULT_FPS` if it is missing or implausible."""
    fps = float(declared_fps or 0)
    return fps if 0 < fps <= MAX_FPS else DEFAULT_FPS


def raise_error(error: VideoError) -> None:
    """Raise `error`. This is the default `ErrorHandler`."""
    raise error
