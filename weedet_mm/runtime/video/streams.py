"""Video by URL: a file, or a live stream, which reconnects when it closes or stalls."""

import logging
import time
from collections.abc import Generator, Iterator
from itertools import count

import av
from av.container import InputContainer

from weedet_mm.runtime.video.download import download_temporarily
from weedet_mm.runtime.video.files import (
    convert_to_bgr,
    decode_container,
    decode_file,
    format_cause,
    open_container,
)
from weedet_mm.runtime.video.frame_counter import get_format_name
from weedet_mm.runtime.video.timed_frame import ErrorHandler, TimedFrame, VideoError, normalize_fps
from weedet_mm.runtime.video.urls import redact_url

OPEN_TIMEOUT_SECONDS = 30.0  # at first; FFmpeg may read a whole file to reach its index
TIMEOUT_SECONDS = 5.0  # for reconnecting, and for each read
RECONNECT_SECONDS = 15.0  # from losing a stream to its next frame; longer than a keyframe interval
RETRY_DELAY_SECONDS = 0.5
# FFmpeg would otherwise read for 5 s to estimate the frame rate.
PROBE_OPTIONS = dict(fpsprobesize="0", analyzeduration="1000000")

logger = logging.getLogger(__name__)


def connect_stream(url: str, open_timeout: float) -> InputContainer:
    """Open `url`, waiting up to `open_timeout` seconds."""
    options = dict(rtsp_flags="prefer_tcp") if url.startswith("rtsp") else {}  # UDP loses packets
    return open_container(
        url, redact_url(url), (open_timeout, TIMEOUT_SECONDS), **PROBE_OPTIONS, **options
    )


def is_file(container: InputContainer) -> bool:
    """Whether `container` declares a length, so that its end is no lost connection."""
    format_name = get_format_name(container)
    if format_name == "mpjpeg":
        return False
    has_size = format_name != "hls" and (container.size or 0) > 0  # HLS gives its playlist's
    has_duration = format_name != "mov" and bool(container.duration)  # MP4, its first fragment's
    return has_size or has_duration or container.streams.video[0].frames > 0


def decode_file_url(
    url: str, container: InputContainer, on_error: ErrorHandler
) -> Generator[TimedFrame, None, None]:
    """Yield every frame of the file at `url`, which `container` has open."""
    name = redact_url(url)
    if url.startswith("http") and get_format_name(container) == "mov":
        container.close()
        with download_temporarily(url, OPEN_TIMEOUT_SECONDS) as path:
            yield from decode_file(path, on_error, name)
    else:
        yield from decode_container(container, name, on_error)


def decode_stream(url: str, container: InputContainer) -> Generator[TimedFrame, None, None]:
    """Yield the frames of `url`, beginning with its open `container`, until it stays lost."""
    name, indices, start_time = redact_url(url), count(), time.monotonic()
    connection: InputContainer | None = container
    deadline = None
    while True:
        try:
            with connection or connect_stream(url, TIMEOUT_SECONDS) as container:
                fps = normalize_fps(container.streams.video[0].guessed_rate)
                for frame in _decode_connection(container, name):
                    deadline, elapsed = None, time.monotonic() - start_time
                    yield TimedFrame(convert_to_bgr(frame), next(indices), elapsed, fps, True)
            cause = f"{name} closed the stream."
        except av.FFmpegError as error:
            cause = f"{name} cannot be read: {format_cause(error)}."
        except VideoError as error:
            cause = str(error)
        if deadline is None:
            logger.warning(f"{cause} Reconnecting for up to {RECONNECT_SECONDS:g} s.")
            deadline = time.monotonic() + RECONNECT_SECONDS
        if time.monotonic() >= deadline:
            raise VideoError(f"The stream was lost after {next(indices)} frames: {cause}")
        connection = None
        time.sleep(RETRY_DELAY_SECONDS)


def _decode_connection(container: InputContainer, name: str) -> Iterator[av.VideoFrame]:
    frame_time, skipped_count = time.monotonic(), 0
    for packet in container.demux(video=0):
        try:
            frames = packet.decode()
        except av.InvalidDataError:
            frames, skipped_count = [], skipped_count + 1
        if frames:
            if skipped_count:
                logger.warning(f"{name} sent {skipped_count} frames that cannot be decoded.")
            yield from frames
            frame_time, skipped_count = time.monotonic(), 0
        elif time.monotonic() - frame_time > RECONNECT_SECONDS:
            raise VideoError(f"{name} sends no frame that can be decoded.")
