"""Drawing boxes on images, and arranging images on a contact sheet."""

import math
from collections.abc import Sequence

import cv2
import numpy as np

from weedet_mm.runtime.images import letterbox_image

# BGR. None is green or brown, the colours of a field.
COLOURS = ((255, 200, 0), (60, 60, 255), (0, 220, 255), (255, 80, 255), (255, 255, 255))
FONT, FONT_SCALE = cv2.FONT_HERSHEY_SIMPLEX, 0.4


def draw_boxes(
    image: np.ndarray, boxes: np.ndarray, labels: Sequence[int], captions: Sequence[str]
) -> np.ndarray:
    """Return a copy of the BGR `image` with each (n, 4) xyxy box drawn in its class's colour."""
    image = image.copy()
    corners = np.rint(boxes).astype(int).tolist()
    for (x1, y1, x2, y2), label, caption in zip(corners, labels, captions, strict=True):
        colour = COLOURS[label % len(COLOURS)]
        cv2.rectangle(image, (x1, y1), (x2, y2), colour)
        cv2.putText(image, caption, (x1, max(y1 - 3, 10)), FONT, FONT_SCALE, colour, 1, cv2.LINE_AA)
    return image


def encode_contact_sheet(images: Sequence[np.ndarray], size: int, columns: int) -> bytes:
    """Return a JPEG of the BGR `images` in a grid of squares of `size` pixels."""
    margin, columns = 4, min(columns, len(images))
    pitch, rows = size + margin, math.ceil(len(images) / columns)
    sheet = np.full((rows * pitch - margin, columns * pitch - margin, 3), 255, np.uint8)
    for index, image in enumerate(images):
        top, left = (pitch * position for position in divmod(index, columns))
        sheet[top : top + size, left : left + size] = letterbox_image(image, size)[0]
    return cv2.imencode(".jpg", sheet)[1].tobytes()
