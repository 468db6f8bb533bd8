"""Decoding an image and fitting it to the network's input. Arrays are uint8, in BGR order."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageFile

from weedet_mm.errors import UserError
from weedet_mm.runtime.decoding.bit_depth import decode_high_bit_depth
from weedet_mm.runtime.decoding.jpeg import load_jpeg
from weedet_mm.runtime.decoding.tiff import TIFF_SIGNATURES, load_tiff_layout

PAD_VALUE = 114
PAD_COLOUR = (PAD_VALUE,) * 3
FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "AVIF")  # Pillow's; pi-heif reads HEIC
ANIMATED_FORMATS = ("PNG", "WEBP", "AVIF")
IMAGE_SUFFIXES = {
    *(".jpg", ".jpeg", ".jfif", ".mpo", ".png", ".bmp", ".tif", ".tiff", ".webp"),
    *(".avif", ".heic", ".heif", ".hif"),
}
PNG_BIT_DEPTH_OFFSET = 24  # in the IHDR chunk, which comes first
MAX_MEGAPIXELS = 150
# One decode then serves the data check and training at any common size, with identical pixels.
MIN_DECODED_SIZE = 640
TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)  # the EXIF orientations that swap width and height
FLIP_CODES = {2: 1, 3: -1, 4: 0, 6: 1, 7: -1, 8: 0}  # `cv2.flip`'s, after any transposition

Size = tuple[int, int]  # width, height


class ImageDecodeError(UserError):
    """An image file is corrupt or unsupported."""

    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(path, cause)
        self.cause = cause

    def __str__(self) -> str:
        return f"{self.args[0]}: {self.cause}"


@dataclass(frozen=True)
class DecodedImage:
    """The result of `decode_image`, which can be resized without decoding the file again."""

    content: np.ndarray  # EXIF-transposed RGB, and perhaps smaller than `size`
    size: Size  # of the EXIF-transposed image at full resolution
    orientation: int  # the EXIF tag

    def pixels(self, size: Size) -> np.ndarray:
        """Return the image as a BGR array, resized to `size`."""
        return cv2.cvtColor(resize_image(self.content, size), cv2.COLOR_RGB2BGR)

    def preview(self, min_size: int) -> np.ndarray:
        """Return a BGR thumbnail by block averaging, which is faster than exact resizing."""
        image = self.content
        factor = max(1, min(max(image.shape[:2]) // min_size, *image.shape[:2]))
        while factor > 1:
            step = 2 if factor % 2 == 0 else factor  # OpenCV halves several times as fast
            height, width = (length // step for length in image.shape[:2])
            blocks = image[: height * step, : width * step]
            image = cv2.resize(blocks, (width, height), interpolation=cv2.INTER_AREA)
            factor //= step
        return cv2.cvtColor(image, cv2.COLOR_RGB2BGR)

    def has_resolution(self, longest_side: int) -> bool:
        """Return whether `decode_image` would give this same content for `longest_side`."""
        return longest_side <= MIN_DECODED_SIZE or self.content.shape[1::-1] == self.size


def decode_image(
    path: Path, longest_side: int | Callable[[Size], int] | None = MIN_DECODED_SIZE
) -> DecodedImage:
    """Decode the image at `path` to 8-bit RGB and apply its orientation.

    Args:
        longest_side: A JPEG is decoded at the smallest scale that has this many pixels on its
            longest side. A function is called with the full EXIF-transposed size.

    Raises:
        ImageDecodeError: The file is corrupt, or has pages or bands that would be lost.
    """
    try:
        with path.open("rb") as file:
            signature = file.read(PNG_BIT_DEPTH_OFFSET + 1)
            if signature.startswith(TIFF_SIGNATURES):
                layout = load_tiff_layout(file)
                _validate_size(layout.size)
                if layout.bits_per_sample > 8:
                    array = decode_high_bit_depth(path.read_bytes())
                    size = (array.shape[1], array.shape[0])
                    return DecodedImage(array, size, _normalize_orientation(layout.orientation))
            with _open_image(file, signature) as header:
                return _decode_opened(header, path, signature, longest_side)
    except Image.DecompressionBombError as error:
        cause = f"larger than the limit of {MAX_MEGAPIXELS} megapixels"
        raise ImageDecodeError(path, cause) from error
    except Image.UnidentifiedImageError as error:
        cause = f"not an image in one of {', '.join(FORMATS)}, HEIC"
        raise ImageDecodeError(path, cause) from error
    except (EOFError, OSError, RuntimeError, SyntaxError, TypeError, ValueError) as error:
        raise ImageDecodeError(path, f"cannot be decoded: {str(error).strip()}") from error


def _open_image(file: IO[bytes], signature: bytes) -> ImageFile.ImageFile:
    try:
        return Image.open(file, formats=FORMATS)
    except Image.UnidentifiedImageError:
        if signature[4:8] != b"ftyp":
            raise
    from pi_heif import HeifImageFile

    # libheif applies the container's rotation, and pi-heif resets the EXIF tag that repeats it.
    file.seek(0)
    return HeifImageFile(file)


def _decode_opened(
    header: ImageFile.ImageFile,
    path: Path,
    signature: bytes,
    longest_side: int | Callable[[Size], int] | None,
) -> DecodedImage:
    raw_size = header.size
    _validate_size(raw_size)
    if header.format in ANIMATED_FORMATS and (frame_count := getattr(header, "n_frames", 1)) > 1:
        raise ValueError(f"it has {frame_count} frames, expected 1. Convert it to a video")
    orientation = _normalize_orientation(header.getexif().get(ExifTags.Base.Orientation))
    is_transposed = header.format == "TIFF"  # by Pillow, as it loads
    size = (
        raw_size[::-1] if orientation in TRANSPOSED_ORIENTATIONS and not is_transposed else raw_size
    )
    if header.format in ("JPEG", "MPO"):  # an MPO's other frames are previews and depth maps
        if callable(longest_side):
            longest_side = longest_side(size)
        if longest_side:
            draft_size = compute_fitted_size(raw_size, max(longest_side, MIN_DECODED_SIZE))
            header.draft("RGB", draft_size)
        content = load_jpeg(header, path.read_bytes())
    elif header.format == "PNG" and signature[PNG_BIT_DEPTH_OFFSET] > 8:
        content = decode_high_bit_depth(path.read_bytes())
    else:
        header.load()
        content = np.asarray(header if header.mode == "RGB" else header.convert("RGB"))
    if orientation != 1 and not is_transposed:
        content = _apply_orientation(content, orientation)
    return DecodedImage(content, size, orientation)


def _apply_orientation(image: np.ndarray, orientation: int) -> np.ndarray:
    if orientation in TRANSPOSED_ORIENTATIONS:
        image = cv2.transpose(image)
    return cv2.flip(image, FLIP_CODES[orientation]) if orientation in FLIP_CODES else image


def _validate_size(size: Size) -> None:
    if size[0] * size[1] > MAX_MEGAPIXELS * 1e6:
        raise Image.DecompressionBombError


def _normalize_orientation(tag_value: Any) -> int:
    return int(tag_value) if tag_value in range(1, 9) else 1


def load_image(path: Path, longest_side: int | None = None) -> tuple[np.ndarray, Size]:
    """Return the EXIF-transposed image, resized to any `longest_side`, and its original size."""
    decoded = decode_image(path, longest_side)
    size = compute_fitted_size(decoded.size, longest_side) if longest_side else decoded.size
    return decoded.pixels(size), decoded.size


def compute_fitted_size(size: Size, longest_side: int) -> Size:
    """Scale `size` to `longest_side`, keeping its aspect ratio."""
    scale = longest_side / max(size)
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def resize_image(image: np.ndarray, size: Size) -> np.ndarray:
    """Resize `image` to `size` without aliasing. An image of that size is returned uncopied."""
    if image.shape[1::-1] == size:
        return image
    # Bilinear interpolation reads 2x2 pixels, so below half size it would skip small plants.
    # Repeated halving is several times faster than OpenCV's area filter.
    while image.shape[1] > 2 * size[0] or image.shape[0] > 2 * size[1]:
        halved_size = np.maximum(size, np.add(image.shape[1::-1], 1) // 2)
        image = cv2.resize(image, halved_size.tolist())
    return cv2.resize(image, size)


def pad_image(image: np.ndarray, size: Size) -> np.ndarray:
    """Pad `image` to `size` at the right and bottom, cropping any excess from rounding a tile."""
    image = image[: size[1], : size[0]]
    bottom, right = size[1] - image.shape[0], size[0] - image.shape[1]
    return cv2.copyMakeBorder(image, 0, bottom, 0, right, cv2.BORDER_CONSTANT, None, PAD_COLOUR)


def letterbox_image(image: np.ndarray, input_size: int) -> tuple[np.ndarray, Size]:
    """Resize and pad `image` to a square. Also return its size before padding.

    The image is at the top left, so dividing boxes by the scale restores original coordinates.
    """
    size = compute_fitted_size((image.shape[1], image.shape[0]), input_size)
    return pad_image(resize_image(image, size), (input_size, input_size)), size
