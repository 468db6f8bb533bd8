"""A cache of decoded images, at the scale of the network's input."""

from pathlib import Path
from threading import Lock

import numpy as np

from weedet_mm.runtime.images import DecodedImage, Size, decode_image
from weedet_mm.runtime.tiling import compute_working_size
from weedet_mm.utils.fileio import atomic_open


class ImageCache:
    """Caches images up to `budget_bytes`, and decodes the others at each use.

    Args:
        input_size: The width and height of the network's input, in pixels.
        tile_size: That of the tiles that are scaled to `input_size`; None scales whole images.
    """

    def __init__(self, input_size: int, budget_bytes: float, tile_size: int | None = None) -> None:
        self.input_size, self.free_bytes, self.tile_size = input_size, budget_bytes, tile_size
        self.cached_images: dict[Path, np.ndarray] = {}

    def get(self, path: Path, full_size: Size) -> np.ndarray:
        """Return the (height, width, 3) BGR image. It may be cached: copy it before writing."""
        if path in self.cached_images:
            return self.cached_images[path]
        target_size = self._compute_target_size(full_size)
        image = decode_image(path, max(target_size)).pixels(target_size)
        self._store_image(path, image)
        return image

    def store_decoded(self, path: Path, decoded: DecodedImage) -> None:
        """Cache an image that was decoded for another purpose, if `get` would return the same."""
        target_size = self._compute_target_size(decoded.size)
        if self.has_capacity(decoded.size) and decoded.has_resolution(max(target_size)):
            self._store_image(path, decoded.pixels(target_size))

    def preload(self, path: Path, full_size: Size) -> None:
        """Decode and cache the image at `path`, if it fits in the remaining budget."""
        if self.has_capacity(full_size):
            self.get(path, full_size)

    def to_shared_cache(self, mapped_path: Path) -> SharedImageCache:
        """Write the images to `mapped_path`, which processes then map as shared memory."""
        with atomic_open(mapped_path, "wb") as file:
            file.writelines(image.tobytes() for image in self.cached_images.values())
        shapes = {path: image.shape for path, image in self.cached_images.items()}
        return SharedImageCache(self.input_size, self.tile_size, mapped_path, shapes)

    def has_capacity(self, full_size: Size) -> bool:
        """Return whether an image of `full_size` fits in the remaining budget once scaled."""
        width, height = self._compute_target_size(full_size)
        return 3 * width * height <= self.free_bytes

    def _compute_target_size(self, full_size: Size) -> Size:
        return compute_working_size(full_size, (self.input_size, self.input_size), self.tile_size)

    def _store_image(self, path: Path, image: np.ndarray) -> None:
        with _BUDGET_LOCK:
            if path not in self.cached_images and image.nbytes <= self.free_bytes:
                self.free_bytes -= image.nbytes
                self.cached_images[path] = image


class SharedImageCache(ImageCache):
    """A read-only, memory-mapped cache. It is pickled as `mapped_path`, without its images."""

    def __init__(
        self,
        input_size: int,
        tile_size: int | None,
        mapped_path: Path,
        shapes: dict[Path, tuple[int, ...]],
    ) -> None:
        super().__init__(input_size, 0, tile_size)
        self.mapped_path, self.shapes = mapped_path, shapes
        if shapes:
            end_offsets = np.cumsum([np.prod(shape) for shape in shapes.values()])
            buffers = np.split(np.asarray(np.memmap(mapped_path, np.uint8, "r")), end_offsets[:-1])
            for path, buffer in zip(shapes, buffers, strict=True):
                self.cached_images[path] = buffer.reshape(shapes[path])

    def __reduce__(self) -> tuple[type, tuple]:
        return SharedImageCache, (self.input_size, self.tile_size, self.mapped_path, self.shapes)


_BUDGET_LOCK = Lock()  # not an attribute, so that a cache can be pickled for dataloader workers
