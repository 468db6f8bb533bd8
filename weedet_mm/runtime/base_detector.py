"""Preprocessing, tiling and postprocessing around any network."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, overload

import numpy as np

from weedet_mm.errors import UserError
from weedet_mm.runtime.backends import get_cpu_count
from weedet_mm.runtime.detections import Detections
from weedet_mm.runtime.images import (
    DecodedImage,
    ImageDecodeError,
    Size,
    decode_image,
    pad_image,
    resize_image,
)
from weedet_mm.runtime.tiling import (
    Tile,
    compute_tile_grid,
    compute_working_size,
    crop_tile,
    merge_tiles,
)

Source = str | os.PathLike | np.ndarray
MAX_DECODING_THREADS = 8
MIN_TILE_SIZE = 64


@dataclass(frozen=True)
class Frame:
    """An image or video frame that is ready for `BaseDetector.detect`."""

    source: Source
    image: np.ndarray  # EXIF-transposed BGR, already resized for the network
    size: Size  # of the EXIF-transposed image, before resizing


class BaseDetector:
    """Subclasses implement `infer`, and `select_detections` unless `infer` returns `Detections`.

    Args:
        size: The network's input width and height.
        tile: The size of the square tiles that images are cut into, in original pixels.
        threshold: The score threshold.
        agnostic_iou: The IoU threshold of class-agnostic NMS. None keeps boxes of every class.
        image_size: The training images' median longest side, in pixels, if it is known.
    """

    inference_precision = "float32"  # or "bfloat16" or "float16"

    def __init__(
        self,
        classes: list[str],
        roles: dict[str, str],
        size: Size,
        tile: int | None,
        threshold: float,
        agnostic_iou: float | None = None,
        image_size: float | None = None,
    ) -> None:
        if not 0 <= threshold <= 1:
            raise UserError(f"threshold must be between 0 and 1, got {threshold}.")
        if tile and tile < MIN_TILE_SIZE:
            raise UserError(f"tile must be at least {MIN_TILE_SIZE} pixels, got {tile}.")
        self.classes, self.roles, self.size = classes, roles, size
        self.tile, self.threshold = tile or None, threshold
        self.agnostic_iou, self.image_size = agnostic_iou, image_size

    @overload
    def __call__(self, images: list[Source] | tuple[Source, ...]) -> list[Detections]: ...
    @overload
    def __call__(self, images: Source) -> Detections: ...
    def __call__(self, images: Any) -> Any:
        """Detect objects in a path or a BGR array. A list of them gives a list of results."""
        if isinstance(images, list | tuple) or getattr(images, "ndim", 0) == 4:
            return list(self.stream(images))
        return self.detect(self.load_frame(images))

    def stream(self, images: Iterable[Source]) -> Iterator[Detections]:
        """Yield each image's detections in order, while the next files are being decoded."""
        return map(self.detect, self.iter_frames(images))

    def iter_frames(
        self, images: Iterable[Source], on_error: Callable[[ImageDecodeError], object] | None = None
    ) -> Iterator[Frame]:
        """Yield a `Frame` per image. Arrays are not prefetched: a camera's would become stale.

        Args:
            on_error: Receives each undecodable file's error, after which iteration continues.
        """
        thread_count = min(get_cpu_count(), MAX_DECODING_THREADS)
        pending: deque[Future[Frame]] = deque()

        def drain_pending(max_pending: int) -> Iterator[Frame]:
            while len(pending) > max_pending:
                if isinstance(error := pending[0].exception(), ImageDecodeError) and on_error:
                    pending.popleft()
                    on_error(error)
                else:
                    yield pending.popleft().result()

        with ThreadPoolExecutor(thread_count) as pool:
            for image in images:
                if isinstance(image, np.ndarray):
                    yield from drain_pending(0)
                    yield self.load_frame(image)
                else:
                    pending.append(pool.submit(self.load_frame, image))
                    yield from drain_pending(thread_count + 1)
            yield from drain_pending(0)

    def load_frame(self, image: Source) -> Frame:
        """Decode a path, or validate a BGR array, and resize the image for the network."""
        if isinstance(image, str | os.PathLike):
            return self.build_frame(image, self.decode_file(image))
        shape, dtype = list(getattr(image, "shape", ())), getattr(image, "dtype", type(image))
        if len(shape) != 3 or shape[2] != 3 or 0 in shape or dtype != np.uint8:
            raise UserError(
                "image must be a path or a uint8 BGR array of shape (height, width, 3), "
                f"got dtype={dtype}, shape={shape}."
            )
        size = (shape[1], shape[0])
        return Frame(image, resize_image(image, self._compute_working_size(size)), size)

    def decode_file(self, path: str | os.PathLike) -> DecodedImage:
        """Decode the image at `path`, at reduced resolution if the input size allows it."""
        return decode_image(Path(path), lambda size: max(self._compute_working_size(size)))

    def build_frame(self, source: Source, decoded: DecodedImage) -> Frame:
        """Resize `decoded` for the network."""
        return Frame(source, decoded.pixels(self._compute_working_size(decoded.size)), decoded.size)

    def detect(self, frame: Frame) -> Detections:
        """Return the detections in `frame`, in the original image's pixels."""
        tiles, tile_detections = compute_tile_grid(frame.size, self.tile), []
        for tile in tiles:
            detections = self.select_detections(self.infer(self.build_input_image(frame, tile)))
            tile_detections.append(self.rescale_detections(detections, frame, tile))
        return self.merge(tiles, tile_detections)

    def merge(self, tiles: list[Tile], tile_detections: list[Detections]) -> Detections:
        """Return the image's detections, given each tile's in that tile's coordinates."""
        detections = merge_tiles(tiles, tile_detections, self.agnostic_iou is not None)
        return self.suppress_other_classes(detections) if len(tiles) > 1 else detections

    def suppress_other_classes(self, detections: Detections) -> Detections:
        """Keep the highest-scoring class of each plant, unless `agnostic_iou` is None."""
        if self.agnostic_iou is None:
            return detections
        return detections.apply_nms(self.agnostic_iou, class_agnostic=True)

    def build_input_image(self, frame: Frame, tile: Tile) -> np.ndarray:
        """Return `tile` of `frame`, padded to the network's input size."""
        return pad_image(crop_tile(frame.image, frame.size, tile)[0], self.size)

    def infer(self, input_image: np.ndarray) -> Any:
        """Run the network on a (height, width, 3) uint8 BGR image of the input size."""
        raise NotImplementedError

    def select_detections(self, outputs: Any) -> Detections:
        """Apply the score threshold and NMS to the outputs of `infer`."""
        return outputs

    def rescale_detections(self, detections: Detections, frame: Frame, tile: Tile) -> Detections:
        """Convert boxes from input pixels to original pixels, relative to `tile`."""
        x1, y1, x2, y2 = tile.window
        boxes = detections.boxes / crop_tile(frame.image, frame.size, tile)[1]
        return replace(detections, boxes=boxes.clip(0, (x2 - x1, y2 - y1) * 2))

    def _compute_working_size(self, size: Size) -> Size:
        return compute_working_size(size, self.size, self.tile)
