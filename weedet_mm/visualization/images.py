"""Images, boxes and heat maps on Matplotlib axes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from weedet_mm.runtime.drawing import COLOURS

MAX_CAPTIONS = 8  # per image; more would hide the plants


def get_class_colour(label: int) -> tuple[float, ...]:
    """Return the RGB colour, from 0 to 1, that `weedet predict` draws `label` in."""
    return tuple(channel / 255 for channel in reversed(COLOURS[label % len(COLOURS)]))


def build_image_grid(
    rows: int, columns: int, image: np.ndarray, panel_inches: float
) -> tuple[Figure, Any]:
    """Build (rows, columns) axes, each `panel_inches` wide with the aspect ratio of `image`."""
    height = panel_inches * min(1.5, image.shape[0] / image.shape[1])
    figure_size = (0.5 + panel_inches * columns, 0.8 + (height + 0.1) * rows)
    figure = Figure(figure_size, layout="constrained")
    grid = figure.subplots(rows, columns, squeeze=False)
    for axes in grid.flat:
        axes.set(xticks=[], yticks=[], frame_on=False)
    return figure, grid


def plot_image(axes: Axes, image: np.ndarray, size: tuple[int, int]) -> None:
    """Plot a BGR `image`, with axes in pixels of the original (width, height) `size`."""
    axes.imshow(image[..., ::-1], extent=(0, size[0], size[1], 0))
    axes.autoscale(False)


def plot_boxes(
    axes: Axes, boxes: np.ndarray, labels: np.ndarray, captions: Sequence[str] = ()
) -> None:
    """Plot (n, 4) xyxy `boxes` in class colours, with `captions` if there are few enough."""
    for (x1, y1, x2, y2), label in zip(boxes, labels, strict=True):
        colour = get_class_colour(label)
        axes.add_patch(Rectangle((x1, y1), x2 - x1, y2 - y1, fill=False, ec=colour))
    for box, label, caption in zip(boxes, labels, captions, strict=False):
        if len(captions) <= MAX_CAPTIONS:
            bbox = dict(fc=get_class_colour(label), ec="none", pad=0.8)
            axes.text(box[0], box[1], caption, fontsize=6.5, va="top", bbox=bbox, clip_on=True)


def plot_heat_map(
    axes: Axes, image: np.ndarray, explanation: Any, size: tuple[int, int], classes: Sequence[str]
) -> None:
    """Plot an `Explanation` over `image`, with `size` as for `plot_image`."""
    detections, heat_map = explanation.detections, explanation.heat_map
    plot_image(axes, image, size)
    if not len(detections):
        bbox = dict(fc="white", ec="none")
        axes.text(0.5, 0.5, "not detected", ha="center", transform=axes.transAxes, bbox=bbox)
        return
    axes.imshow(heat_map, "turbo", alpha=0.5, vmin=0, vmax=1, extent=(0, size[0], size[1], 0))
    pairs = zip(detections.labels, detections.scores, strict=True)
    captions = [f"{classes[label]} {score:.2f}" for label, score in pairs]
    plot_boxes(axes, detections.boxes, detections.labels, captions)
