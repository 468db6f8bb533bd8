"""The YOLOv8-MBM paper's six offline augmentations, of an image together with its boxes."""

from collections.abc import Callable
from functools import partial

import cv2
import numpy as np
from numpy.random import Generator

from weedet_mm.runtime.images import PAD_VALUE

NOISE_SIGMA = 12  # of 255 levels; the paper gives no strengths
SALT_AND_PEPPER_FRACTION = 0.02

# A (height, width, 3) uint8 image, and (n, 4) boxes as x1, y1, x2, y2 in pixels.
Sample = tuple[np.ndarray, np.ndarray]
Augmentation = Callable[[np.ndarray, np.ndarray, Generator], Sample]


def rotate_sample(image: np.ndarray, boxes: np.ndarray, _: Generator, degrees: float) -> Sample:
    """Rotate anticlockwise, padding instead of cropping. Each box encloses its rotated corners."""
    size = np.array(image.shape[1::-1])
    rotation = cv2.getRotationMatrix2D((0, 0), degrees, 1)[:, :2].round(12)
    new_size = np.ceil(abs(rotation) @ size).astype(int)
    # OpenCV puts integer coordinates at pixel centres, and boxes put them at pixel edges.
    translation = (new_size - 1) / 2 - rotation @ (size - 1) / 2
    affine = np.column_stack([rotation, translation])
    rotated = cv2.warpAffine(image, affine, new_size.tolist(), borderValue=(PAD_VALUE,) * 3)
    corners = (boxes[:, [[0, 1], [2, 1], [0, 3], [2, 3]]] - size / 2) @ rotation.T + new_size / 2
    return rotated, np.hstack([corners.min(axis=1), corners.max(axis=1)])


def flip_sample(image: np.ndarray, boxes: np.ndarray, _: Generator, axis: int) -> Sample:
    """Flip horizontally if `axis` is 0, and vertically if it is 1."""
    flipped_boxes = boxes.copy()
    flipped_boxes[:, [axis, axis + 2]] = image.shape[1 - axis] - boxes[:, [axis + 2, axis]]
    return cv2.flip(image, 1 - axis), flipped_boxes


def add_gaussian_noise(image: np.ndarray, boxes: np.ndarray, rng: Generator) -> Sample:
    """Add independent noise with a standard deviation of `NOISE_SIGMA` to each channel."""
    noise = NOISE_SIGMA * rng.standard_normal(image.shape, np.float32)
    return cv2.add(image, noise, dtype=cv2.CV_8U), boxes


def add_salt_and_pepper_noise(image: np.ndarray, boxes: np.ndarray, rng: Generator) -> Sample:
    """Set `SALT_AND_PEPPER_FRACTION` of the pixels to black or white."""
    random_values, noisy_image = rng.random(image.shape[:2], np.float32), image.copy()
    noisy_image[random_values < SALT_AND_PEPPER_FRACTION / 2] = 0
    noisy_image[random_values > 1 - SALT_AND_PEPPER_FRACTION / 2] = 255
    return noisy_image, boxes


OFFLINE_AUGMENTATIONS: dict[str, Augmentation] = dict(
    rotate45=partial(rotate_sample, degrees=45),
    rotate90=partial(rotate_sample, degrees=90),
    mirror_horizontal=partial(flip_sample, axis=0),
    mirror_vertical=partial(flip_sample, axis=1),
    gaussian_noise=add_gaussian_noise,
    salt_and_pepper=add_salt_and_pepper_noise,
)
