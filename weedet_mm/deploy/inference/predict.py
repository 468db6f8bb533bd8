"""`weedet predict`: detection in images, video or a camera, with results written to files."""

import logging
from collections import Counter
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from tqdm import tqdm

from weedet_mm.deploy.inference.result_files import PREVIEW_DIRECTORY, ResultFiles
from weedet_mm.deploy.inference.sources import SourceFrame, find_sources
from weedet_mm.deploy.inference.writers import DetectionWriter, PreviewWriter
from weedet_mm.errors import UserError
from weedet_mm.runtime.base_detector import MIN_TILE_SIZE, BaseDetector
from weedet_mm.upstream.environment import check_install
from weedet_mm.utils.fileio import attribute_errors_to
from weedet_mm.utils.locking import lock_directory

MAX_SIZE_RATIO = 2  # of an image's longest side to the training images'

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Summary:
    """The totals of one `predict` call."""

    frames: int
    counts: dict[str, int]  # boxes, by class
    failures: list[str]


def predict(
    detector: BaseDetector,
    source: str | Path,
    output_directory: str | Path,
    draw: bool = True,
    save_labels: str | None = None,
    max_frames: int | None = None,
    overwrite: bool = False,
) -> Summary:
    """Detect in an image, a video, a directory of either, or a camera, which Ctrl-C ends.

    Args:
        detector: A `Detector`, or what `open_model` returns.
        save_labels: "voc", "yolo" or "coco", for pseudo-labels in `output_directory`/labels.
        overwrite: Replace earlier results, but never labels or the user's files.
    """
    sources, output_directory = find_sources(source), Path(output_directory)
    preview_directory = output_directory / PREVIEW_DIRECTORY
    is_in_previews = sources.root.resolve().is_relative_to(preview_directory.resolve())
    if sources.camera is None and is_in_previews:
        raise UserError(f"{source} is in {preview_directory}. Choose another --out.")
    writers: list[Any] = []
    frame_count, counts, has_large_image = 0, Counter[int](), False
    with (
        attribute_errors_to(output_directory),
        lock_directory(output_directory),
        ExitStack() as stack,
    ):
        results = ResultFiles(output_directory, overwrite)
        if save_labels:
            check_install()
            from weedet_mm.deploy.inference.pseudo_labels import PseudoLabelWriter

            label_writer = PseudoLabelWriter(output_directory, save_labels, detector, sources)
            writers.append(stack.enter_context(closing(label_writer)))
        has_video = sources.videos or sources.camera is not None
        total = max_frames or (None if has_video else len(sources.images))
        frames = islice(stack.enter_context(closing(sources.iter_frames(detector))), max_frames)
        try:
            for source_frame in tqdm(frames, total=total, unit="frame", leave=False, disable=None):
                if not frame_count:  # so that a source that cannot be read replaces nothing
                    results.delete_earlier_results()
                    writer_types = [DetectionWriter, PreviewWriter] if draw else [DetectionWriter]
                    writers += [build(results, detector.classes, stack) for build in writer_types]
                has_large_image = has_large_image or _warn_of_scale(detector, source_frame)
                detections = detector.detect(source_frame.frame)
                for writer in writers:
                    writer.add(source_frame, detections)
                frame_count += 1
                counts.update(detections.labels.tolist())
        except KeyboardInterrupt:
            if not sources.is_live:
                raise
    counts_by_name = {name: counts[label] for label, name in enumerate(detector.classes)}
    return Summary(frame_count, counts_by_name, sources.failures)


def _warn_of_scale(detector: BaseDetector, source_frame: SourceFrame) -> bool:
    """Warn if the frame is downscaled far more than the training images. Return whether it is."""
    training_size = round(detector.image_size or max(detector.size))
    width, height = source_frame.frame.size
    if detector.tile or max(width, height) <= MAX_SIZE_RATIO * max(training_size, *detector.size):
        return False
    reference = "training images were about" if detector.image_size else "input is"
    logger.warning(
        f"{source_frame.name} is {width}x{height} pixels, and the model's {reference} "
        f"{training_size}. Plants that become too small in downscaling are missed. "
        f"To detect at the training scale, pass --tile {max(training_size, MIN_TILE_SIZE)}."
    )
    return True
