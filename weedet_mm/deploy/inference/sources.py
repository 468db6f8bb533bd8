"""The source of `weedet predict`, as a sequence of frames."""

import logging
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from weedet_mm.deploy.inference.media_files import (
    VIDEO_SUFFIXES,
    find_media_files,
    format_unsupported_type,
)
from weedet_mm.errors import UserError
from weedet_mm.runtime.base_detector import BaseDetector, Frame
from weedet_mm.runtime.images import IMAGE_SUFFIXES
from weedet_mm.runtime.video.frames import CAMERA_DEVICE, decode_frames
from weedet_mm.runtime.video.timed_frame import VideoError
from weedet_mm.runtime.video.urls import is_url

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class SourceFrame:
    """An image or a video frame, with its position in the source."""

    name: str  # the file's path inside the source
    frame: Frame
    index: int | None = None  # these three are a video's, as in `TimedFrame`
    time: float | None = None
    fps: float | None = None


@dataclass
class Sources:
    """The inputs that a source argument refers to, and the errors in reading them."""

    root: Path
    images: list[Path] = field(default_factory=list)
    videos: list[Path] = field(default_factory=list)
    camera: str | int | None = field(default=None, repr=False)  # or any URL, with its password
    failures: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    is_live: bool = False  # known from the first frame

    def iter_frames(self, detector: BaseDetector) -> Generator[SourceFrame, None, None]:
        """Yield every frame. An input that fails is added to `failures`, and is skipped."""
        for message in (*self.warnings, *self.failures):
            logger.warning(message)
        for frame in detector.iter_frames(self.images, self._add_failure):
            yield SourceFrame(self._get_name(Path(str(frame.source))), frame)
        for path in self.videos:
            yield from self._read_video(detector, path, self._get_name(path))
        if self.camera is not None:
            yield from self._read_video(detector, self.camera, _get_url_name(str(self.camera)))

    def _read_video(
        self, detector: BaseDetector, source: Path | str | int, name: str
    ) -> Iterator[SourceFrame]:
        try:
            with closing(decode_frames(source, True, self._add_failure)) as frames:
                for frame in frames:
                    self.is_live = frame.is_live
                    timing = (frame.index, frame.time, frame.fps)
                    frame_name = "camera" if frame.is_live else name
                    yield SourceFrame(frame_name, detector.load_frame(frame.image), *timing)
        except VideoError as error:
            self._add_failure(error)

    def _get_name(self, path: Path) -> str:
        return path.relative_to(self.root).as_posix()

    def _add_failure(self, error: UserError) -> None:
        logger.warning(str(error))
        self.failures.append(str(error))


def find_sources(source: str | Path) -> Sources:
    """Resolve an image, a video, a directory, a URL, or a camera's index or device file."""
    text = str(source)
    if is_url(text):
        return Sources(Path(), camera=text)
    path = Path(source).expanduser()
    if path.is_dir():
        media = find_media_files(path)
        if not (media.images or media.videos):
            messages = [f"{path} has no image or video to process.", *media.errors, *media.warnings]
            raise UserError("\n".join(messages))
        return Sources(path, media.images, media.videos, None, media.errors, media.warnings)
    if not path.is_file():
        if text.isdecimal() or CAMERA_DEVICE.fullmatch(text):
            return Sources(Path(), camera=int(text) if text.isdecimal() else text)
        raise UserError(f"{path}: no such image, directory, video or camera.")
    if path.suffix.lower() in VIDEO_SUFFIXES:
        return Sources(path.parent, videos=[path])
    if path.suffix.lower() in IMAGE_SUFFIXES:
        return Sources(path.parent, images=[path])
    raise UserError(format_unsupported_type(path))


def _get_url_name(url: str) -> str:
    """Return the file name in `url`, if it is a simple one. Any other part may be a password."""
    path_text, _, query = url.partition("?")
    path = PurePosixPath(path_text)
    is_plain = path.stem.replace("-", "").replace("_", "").isalnum() and "@" not in query
    return path.name if is_plain and path.suffix.lower() in VIDEO_SUFFIXES else "video"
