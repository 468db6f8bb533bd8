"""Decoding a video file with PyAV, frame by frame, past any corrupt data."""

from collections.abc import Generator, Iterator
from pathlib import Path

import av
import numpy as np
from av.container import InputContainer

from weedet_mm.runtime.video.frame_counter import FrameCounter, build_frame_counter
from weedet_mm.runtime.video.timed_frame import ErrorHandler, TimedFrame, VideoError, normalize_fps

MAX_DEMUXING_ERRORS = 100


def open_container(
    source: Path | str, name: str, timeout: tuple[float, float] | None = None, **options: str
) -> InputContainer:
    """Open `source`, which has a video stream. Errors give `name`, and never a URL's password."""
    try:
        container = av.open(source, "r", container_options=options, timeout=timeout)
    except av.FFmpegError as error:
        raise VideoError(f"{name} cannot be opened as video: {format_cause(error)}.") from None
    if not container.streams.video or container.streams.video[0].codec_context is None:
        container.close()
        raise VideoError(f"{name} has no video stream that can be decoded.")
    return container


def format_cause(error: av.FFmpegError) -> str:
    """Return the cause of `error`. `str(error)` would include the URL."""
    return "timed out" if isinstance(error, av.ExitError) else str(error.strerror)


def convert_to_bgr(frame: av.VideoFrame) -> np.ndarray:
    """Return `frame` as a BGR array, rotated by its display matrix, which phones record."""
    image = frame.to_ndarray(format="bgr24")
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is not None:
        # Pixel (x, y) is displayed at (a x + c y, b x + d y).
        a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
        if abs(b) > abs(a):
            image, a, d = image.swapaxes(0, 1), c, b
        image = image[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]
    return np.ascontiguousarray(image)


def decode_file(
    path: Path, on_error: ErrorHandler, name: str | None = None
) -> Generator[TimedFrame, None, None]:
    """Yield the frames of the video at `path`. Errors give `name`, by default the path."""
    name = name or str(path)
    # The file may be a playlist, which must not make FFmpeg connect to the network.
    container = open_container(path, name, protocol_whitelist="file")
    yield from decode_container(container, name, on_error)


def decode_container(
    container: InputContainer, name: str, on_error: ErrorHandler
) -> Generator[TimedFrame, None, None]:
    """Yield each decodable frame. Then pass any losses to `on_error`, and close `container`."""
    issues: list[str] = []
    with container:
        stream = container.streams.video[0]
        counter = build_frame_counter(container, stream, normalize_fps(stream.guessed_rate))
        start_time = None
        try:
            for frame in _decode_packets(container, counter, issues):
                index = counter.add_frame(frame)
                time = counter.get_time(frame)
                if start_time is None:
                    start_time = time - index / counter.fps
                yield TimedFrame(convert_to_bgr(frame), index, time - start_time, counter.fps)
            counter.skip_frames(counter.count_lost_at_end())
            if not counter.next_index:
                issues.append("it has no frame that can be decoded")
        finally:  # a consumer that stops early is told of the losses so far
            if issues := counter.format_losses() + issues:
                on_error(VideoError(f"{name} is corrupt or truncated: {'; '.join(issues)}."))


def _decode_packets(
    container: InputContainer, counter: FrameCounter, issues: list[str]
) -> Iterator[av.VideoFrame]:
    stream = counter.stream
    for packet in _demux(container, issues):
        counter.add_packet(packet)
        if packet.stream_index == stream.index:
            yield from _decode_packet(packet, counter)
    yield from _decode_packet(None, counter)


def _decode_packet(packet: av.Packet | None, counter: FrameCounter) -> list[av.VideoFrame]:
    """A `packet` of None flushes the decoder."""
    try:
        return counter.stream.decode(packet)
    except av.FFmpegError:
        if packet is not None:
            counter.add_decoding_error()
        return []


def _demux(container: InputContainer, issues: list[str]) -> Iterator[av.Packet]:
    for _ in range(MAX_DEMUXING_ERRORS):
        try:
            yield from (packet for packet in container.demux() if packet.size)
            return
        except av.FFmpegError as error:
            if (issue := f"reading failed ({format_cause(error)})") not in issues:
                issues.append(issue)
            if not isinstance(error, av.InvalidDataError):
                return
