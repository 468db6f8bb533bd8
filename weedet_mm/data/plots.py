"""Charts and contact sheets of a dataset."""

import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure

from weedet_mm.data.structures import AnnotatedDataset, ImageRecord
from weedet_mm.data.writer import generate_augmented_images
from weedet_mm.runtime.drawing import draw_boxes, encode_contact_sheet
from weedet_mm.runtime.images import compute_fitted_size, load_image, resize_image
from weedet_mm.utils.fileio import atomic_open
from weedet_mm.visualization.style import get_text_settings

SAMPLE_COUNT, SAMPLE_SIZE = 12, 400
PREVIEW_ROWS, PREVIEW_SIZE = 3, 280
MAX_POINTS_PER_CLASS = 5000  # more would only overlap
MAX_CHARTED_CLASSES = 60


def render_report_figures(dataset: AnnotatedDataset) -> dict[str, bytes]:
    """Return the encoded charts and contact sheet of a data check, by file name."""
    figures = {}
    with rc_context(get_text_settings()):
        class_chart = plot_class_counts(dataset.classes, dataset.count_images_by_class())
        charts = {"classes.png": class_chart, "box_sizes.png": _plot_box_sizes(dataset)}
        for name, figure in charts.items():
            figure.savefig(buffer := io.BytesIO(), format="png", dpi=130)
            figures[name] = buffer.getvalue()
    thumbnails = [
        _draw_thumbnail(dataset, record, load_image(record.path, SAMPLE_SIZE)[0], SAMPLE_SIZE)
        for record in select_varied_images(dataset, dataset.images, SAMPLE_COUNT)
    ]
    return figures | {"samples.jpg": encode_contact_sheet(thumbnails, SAMPLE_SIZE, 4)}


def save_augmentation_preview(dataset: AnnotatedDataset, seed: int, path: Path) -> None:
    """Save one row for each of a few training images: the original, then its augmentations."""
    thumbnails = []
    for record in select_varied_images(dataset, dataset.split("train"), PREVIEW_ROWS):
        original = ("original", load_image(record.path)[0], record.boxes)
        row = [original, *generate_augmented_images(record, seed)]
        for _, image, boxes in row:
            thumbnails.append(_draw_thumbnail(dataset, record, image, PREVIEW_SIZE, boxes))
    with atomic_open(path, "wb") as file:
        file.write(encode_contact_sheet(thumbnails, PREVIEW_SIZE, len(row)))


def _draw_thumbnail(
    dataset: AnnotatedDataset,
    record: ImageRecord,
    image: np.ndarray,
    max_size: int,
    boxes: np.ndarray | None = None,
) -> np.ndarray:
    """Resize `image` and draw `boxes`, which are in its pixels. The default is `record.boxes`."""
    size = record.size if boxes is None else (image.shape[1], image.shape[0])
    scaled_boxes = (record.boxes if boxes is None else boxes) * max_size / max(size)
    labels = record.labels.tolist()
    thumbnail = resize_image(image, compute_fitted_size(size, max_size))
    return draw_boxes(thumbnail, scaled_boxes, labels, [dataset.classes[label] for label in labels])


def select_varied_images(
    dataset: AnnotatedDataset, images: Sequence[ImageRecord], count: int
) -> list[ImageRecord]:
    """Return up to `count` of `images`: one per class, rarest first, and then random ones."""
    shuffled = [images[index] for index in np.random.default_rng(0).permutation(len(images))]
    rarest = np.argsort(dataset.count_boxes(images))[: 2 * count]
    examples = [
        next((image for image in shuffled if label in image.labels), None) for label in rarest
    ]
    return list(dict.fromkeys([*filter(None, examples), *shuffled[:count]]))[:count]


def _select_frequent_labels(counts: np.ndarray) -> list[int]:
    return sorted(np.argsort(-counts, kind="stable")[:MAX_CHARTED_CLASSES].tolist())


def plot_class_counts(classes: Sequence[str], image_counts: dict[str, list[int]]) -> Figure:
    """Plot a bar chart of `image_counts`, which has one count per class for each split."""
    labels = _select_frequent_labels(np.sum(list(image_counts.values()), axis=0))
    figure = Figure((8, 1.5 + 0.25 * len(labels) * len(image_counts)), layout="constrained")
    axes, bar_height = figure.subplots(), 0.8 / len(image_counts)
    for index, (split, counts) in enumerate(image_counts.items()):
        positions = np.arange(len(labels)) + index * bar_height
        bars = axes.barh(positions, np.take(counts, labels), bar_height, label=split)
        axes.bar_label(bars, padding=3)
    names = [classes[label] for label in labels]
    axes.set_yticks(np.arange(len(labels)) + 0.4 - bar_height / 2, names)
    axes.invert_yaxis()
    axes.set_xlabel("Images that contain the class")
    axes.margins(x=0.1)
    figure.legend(loc="outside upper center", ncols=3)
    return figure


def _plot_box_sizes(dataset: AnnotatedDataset) -> Figure:
    images = dataset.images
    box_sizes = np.concatenate([image.boxes[:, 2:] - image.boxes[:, :2] for image in images])
    labels = np.concatenate([image.labels for image in images])
    figure = Figure((8, 6), layout="constrained")
    axes = figure.subplots()
    # The most frequent class is drawn first, under the others.
    counts = dataset.count_boxes(images)
    for label in sorted(_select_frequent_labels(counts), key=lambda label: -counts[label]):
        if len(points := box_sizes[labels == label]):
            points = points[:: len(points) // MAX_POINTS_PER_CLASS + 1]
            axes.loglog(*points.T, ".", markersize=4, alpha=0.5, label=f" {dataset.classes[label]}")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:g}")
        axis.set_minor_formatter("")
    axes.set(xlabel="Box width (px)", ylabel="Box height (px)")
    if len(box_sizes):
        figure.legend(loc="outside right upper", markerscale=3)
    return figure
