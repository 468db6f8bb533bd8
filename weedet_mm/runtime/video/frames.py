"""Frames from a video file, a network stream or a local camera."""

import os
import re
import time
from collections import deque
from collections.abc import Generator, Iterable
from contextlib import closing
from itertools import count
from pathlib import Path
from threading import Condition, Event, Thread
from typing import TypeVar

import cv2
import numpy as np

from weedet_mm.runtime.video.timed_frame import (
    ErrorHandler,
    TimedFrame,
    VideoError,
    normalize_fps,
    raise_error,
)
from weedet_mm.runtime.video.urls import is_url

VideoSource = str | os.PathLike | int | cv2.VideoCapture
Frames = Generator[np.ndarray, None, None]
FrameType = TypeVar("FrameType")
CAMERA_DEVICE = re.compile(r"/dev/(video\d+|v4l/.+)")
RELEASE_TIMEOUT_SECONDS = 2


def video_frames(source: VideoSource) -> Frames:
    """Yield every frame as a BGR array. If any were lost, raise `VideoError` after the last."""
    return _get_images(decode_frames(source, drop_stale=False))


def camera_frames(camera: VideoSource = 0) -> Frames:
    """Yield the newest frame each time, from a camera's index, device file or stream URL.

    A disconnected camera raises `VideoError`. From a file, no frame is dropped.
    """
    return _get_images(decode_frames(camera, drop_stale=True))


def decode_frames(
    source: VideoSource, drop_stale: bool, on_error: ErrorHandler = raise_error
) -> Generator[TimedFrame, None, None]:
    """Yield the frames of `source`, or raise `VideoError` if it cannot be opened or is lost.

    Args:
        drop_stale: Of a live source, yield only the newest frame each time.
        on_error: Receives the error that lists a file's lost frames.
    """
    if isinstance(source, int | cv2.VideoCapture) or CAMERA_DEVICE.fullmatch(str(source)):
        frames = _read_camera(source)
    else:
        # Importing PyAV is slow, and images do not need it.
        from weedet_mm.runtime.video import files, streams

        if not is_url(source):
            yield from files.decode_file(Path(source), on_error)
            return
        container = streams.connect_stream(str(source), streams.OPEN_TIMEOUT_SECONDS)
        if streams.is_file(container):
            yield from streams.decode_file_url(str(source), container, on_error)
            return
        frames = streams.decode_stream(str(source), container)
    yield from newest_frames(frames) if drop_stale else frames


def _get_images(frames: Generator[TimedFrame, None, None]) -> Frames:
    with closing(frames):
        yield from (frame.image for frame in frames)


def _read_camera(camera: VideoSource) -> Generator[TimedFrame, None, None]:
    if isinstance(camera, cv2.VideoCapture):
        name, capture = "The camera", camera
    else:
        name = f"Camera {camera}"
        capture = cv2.VideoCapture(camera if isinstance(camera, int) else os.fspath(camera))
    try:
        if not capture.isOpened():
            raise VideoError(f"{name} cannot be opened.")
        fps, start_time = normalize_fps(capture.get(cv2.CAP_PROP_FPS)), time.monotonic()
        for index in count():
            is_read, image = capture.read()
            if not is_read:
                raise VideoError(f"{name} stopped after {index} frames. Check its connection.")
            yield TimedFrame(image, index, time.monotonic() - start_time, fps, is_live=True)
    finally:
        capture.release()


def newest_frames(frames: Iterable[FrameType]) -> Generator[FrameType, None, None]:
    """Read `frames` in a thread and yield the newest each time, dropping the stale ones."""
    latest_frame: deque[FrameType] = deque(maxlen=1)
    outcomes: list[Exception | None] = []
    condition, stop_event = Condition(), Event()

    def append_and_notify(target: deque | list, item: object) -> None:
        with condition:
            target.append(item)
            condition.notify()

    def read_frames() -> None:
        try:
            for frame in frames:
                append_and_notify(latest_frame, frame)
                if stop_event.is_set():
                    break
            append_and_notify(outcomes, None)
        except Exception as error:  # raised again in the consumer's thread
            append_and_notify(outcomes, error)

    reader = Thread(target=read_frames, daemon=True)
    reader.start()
    try:
        while True:
            with condition:
                condition.wait_for(lambda: latest_frame or outcomes)
                if not latest_frame:
                    break
                frame = latest_frame.pop()
            yield frame
    finally:
        stop_event.set()
        reader.join(RELEASE_TIMEOUT_SECONDS)
    if error := outcomes[0]:
        raise error
