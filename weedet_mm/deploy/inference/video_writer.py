"""Writing H.264 in MP4, which browsers play."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from pathlib import Path

import av
import numpy as np

from weedet_mm.errors import UserError
from weedet_mm.runtime.images import Size

TIME_BASE = Fraction(1, 90_000)
# Without B-frames, an MP4's duration is right at a variable frame rate too.
ENCODER_OPTIONS = dict(preset="superfast", bf="0")
BT601 = 6  # FFmpeg's AVCOL_SPC_SMPTE170M. Browsers assume BT.709 for HD video that has no tag


class VideoWriter:
    """A failed write raises `UserError` and deletes the file, which would not play."""

    def __init__(self, path: Path, size: Size, fps: float) -> None:
        self.path, self.last_pts = path, -1
        self.container = av.open(path, "w", "mp4", container_options=dict(movflags="+faststart"))
        frame_rate = Fraction(fps).limit_denominator(1001)
        self.stream = self.container.add_stream("libx264", frame_rate, dict(ENCODER_OPTIONS))
        encoder = self.stream.codec_context
        encoder.width, encoder.height = (length + length % 2 for length in size)  # 4:2:0 needs even
        encoder.pix_fmt, encoder.colorspace, encoder.time_base = "yuv420p", BT601, TIME_BASE

    def write(self, image: np.ndarray, time: float) -> None:
        """Add the BGR `image`, to be displayed at `time` seconds."""
        frame = av.VideoFrame.from_ndarray(image, "bgr24")
        frame.pts = self.last_pts = max(round(time / TIME_BASE), self.last_pts + 1)
        frame.time_base = TIME_BASE
        with self._report_errors():
            self.container.mux(self.stream.encode(frame))

    def close(self) -> None:
        """Flush the encoder and close the file, unless a failed write deleted it."""
        if self.path.exists():
            with self._report_errors():
                self.container.mux(self.stream.encode())
                self.container.close()

    @contextmanager
    def _report_errors(self) -> Iterator[None]:
        try:
            yield
        except av.FFmpegError as error:
            with suppress(av.FFmpegError):
                self.container.close()
            self.path.unlink()
            raise UserError(
                f"{self.path} cannot be written: {error.strerror}. --no-draw writes no preview."
            ) from error
