"""The figures that show images: detections side by side, the worst misses, and Grad-CAM."""

import math
from collections.abc import Iterator

import numpy as np
from matplotlib.patches import Patch

from weedet_mm.checkpoint.model_loader import load_model
from weedet_mm.data.plots import select_varied_images
from weedet_mm.data.structures import ImageRecord
from weedet_mm.evaluation.matching import find_missed_boxes
from weedet_mm.explain.gradcam import DISPLAY_SIZE, GradCAMExplainer
from weedet_mm.runtime.images import load_image
from weedet_mm.study.analysis.evaluated_run import Tags, compute_box_sizes
from weedet_mm.study.analysis.results import FinishedRuns
from weedet_mm.study.analysis.statistics import assign_blocks
from weedet_mm.study.report.footnotes import build_footnotes
from weedet_mm.study.report.records import StudyResults
from weedet_mm.visualization.images import (
    build_image_grid,
    get_class_colour,
    plot_boxes,
    plot_heat_map,
    plot_image,
)
from weedet_mm.visualization.style import ReportFigure, add_legend, wrap_text

MAX_IMAGES, MAX_MODELS = 4, 14
MAX_MISSES, MISS_COLUMNS = 10, 5
MISS_CROP_SCALE = 0.9  # a crop's half-width, as a multiple of its box's longer side


def plot_qualitative_figures(
    results: StudyResults, finished: FinishedRuns, tags: Tags, device: str
) -> Iterator[ReportFigure]:
    """Plot the figures one at a time, so that the caller's Matplotlib style applies."""
    plotter = QualitativePlotter(results, finished, tags)
    yield plotter.plot_detections()
    yield from plotter.plot_worst_misses()
    yield plotter.plot_heat_maps(device)


class QualitativePlotter:
    """Plots each experiment's first seed, on images selected by annotations and tags alone."""

    def __init__(self, results: StudyResults, finished: FinishedRuns, tags: Tags) -> None:
        self.finished, self.tags, self.labels = finished, tags, build_footnotes(results).labels
        self.first_runs = {name: runs[0] for name, runs in list(finished.items())[:MAX_MODELS]}
        reference = finished[results["reference"]][0]
        self.dataset, self.images = reference.run.experiment.data.annotations, reference.images
        self.selected = self._select_images()
        self.previews = [load_image(image.path, DISPLAY_SIZE)[0] for image in self.selected]

    def plot_detections(self) -> ReportFigure:
        """Plot the ground truth, and below it each model's detections."""
        names = ["Ground truth", *(self.labels[name] for name in self.first_runs)]
        figure, grid = self._build_grid(names, [*map(self._format_title, self.selected)])
        shown_labels: set[int] = set()
        for column, image, preview in zip(grid.T, self.selected, self.previews, strict=True):
            for axes in column:
                plot_image(axes, preview, image.size)
            plot_boxes(column[0], image.boxes, image.labels)
            shown_labels.update(image.labels.tolist())
            for axes, run in zip(column[1:], self.first_runs.values(), strict=True):
                detections = run.confident_detections[self.images.index(image)]
                scores = [f"{score:.2f}" for score in detections.scores]
                plot_boxes(axes, detections.boxes, detections.labels, scores)
                shown_labels.update(detections.labels.tolist())
        labels = sorted(shown_labels)
        swatches = [Patch(fc=get_class_colour(label), ec="0.5") for label in labels]
        add_legend(figure, swatches, [self.dataset.classes[label] for label in labels])
        caption = (
            "Each model's first seed, at its score threshold. The images are selected to cover the "
            "classes and tags, independently of any model's result."
        )
        return ReportFigure("detections", "Detections side by side", caption, figure, True)

    def plot_worst_misses(self) -> Iterator[ReportFigure]:
        """Plot the ground-truth boxes that the most runs miss. Yields nothing if there are none."""
        runs = [run for seeds in self.finished.values() for run in seeds]
        classes, roles = self.dataset.classes, self.dataset.roles
        misses = []  # per image: (miss count, is weed, box size, image index, box index)
        for index, image in enumerate(self.images):
            is_missed = [find_missed_boxes(image, run.confident_detections[index]) for run in runs]
            is_weed = [roles.get(classes[label]) == "weed" for label in image.labels]
            counts, sizes = np.sum(is_missed, axis=0).tolist(), compute_box_sizes(image).tolist()
            ranks = enumerate(zip(counts, is_weed, sizes, strict=True))
            misses += sorted((*rank, index, box) for box, rank in ranks if rank[0])[-1:]
        # One per block, since near-duplicates show the same plant.
        blocks = assign_blocks(self.images, self.dataset.root)[0]
        miss_by_block = {blocks[miss[3]]: miss for miss in sorted(misses)}
        if not (misses := sorted(miss_by_block.values(), reverse=True)[:MAX_MISSES]):
            return
        shape = math.ceil(len(misses) / MISS_COLUMNS), min(len(misses), MISS_COLUMNS)
        figure, grid = build_image_grid(*shape, np.empty((6, 5)), 1.9)
        figure.set_figwidth(max(4, figure.get_figwidth()))
        for axes, (miss_count, _, _, index, box) in zip(grid.flat, misses, strict=False):
            image = self.images[index]
            plot_image(axes, load_image(image.path, min(max(image.size), 2000))[0], image.size)
            plot_boxes(axes, image.boxes[[box]], image.labels[[box]])
            corners = image.boxes[box].reshape(2, 2)
            radius = min(MISS_CROP_SCALE * np.ptp(corners, axis=0).max(), max(image.size) / 2)
            max_centre = np.maximum(radius, np.subtract(image.size, radius))
            x, y = corners.mean(axis=0).clip(radius, max_centre)
            axes.set(xlim=(x - radius, x + radius), ylim=(y + radius, y - radius))
            name = wrap_text(classes[image.labels[box]], 30)
            axes.set_title(f"{name}\nmissed by {miss_count} of {len(runs)} runs", fontsize=8)
            axes.set_xlabel(wrap_text(image.name, 32), fontsize=7)
        caption = (
            "The plants that the most runs miss or misclassify: weeds first, then the largest, and "
            "one per block of images. A plant that every run misses may be annotated wrongly."
        )
        yield ReportFigure("worst_misses", "The worst misses", caption, figure, True)

    def plot_heat_maps(self, device: str) -> ReportFigure:
        """Plot each model's Grad-CAM for the rarest class of each selected image."""
        box_counts = self.dataset.count_boxes(self.images)
        labels = [min(image.labels.tolist(), key=box_counts.__getitem__) for image in self.selected]
        titles = [wrap_text(self.dataset.classes[label]) for label in labels]
        figure, grid = self._build_grid([self.labels[name] for name in self.first_runs], titles)
        for row, evaluated in zip(grid, self.first_runs.values(), strict=True):
            model = load_model(evaluated.run.directory, [evaluated.run.experiment.cfg], device)
            panels = zip(row, self.selected, self.previews, labels, strict=True)
            for axes, image, preview, label in panels:
                explanation = GradCAMExplainer(model, load_image(image.path)[0]).explain_class(
                    label
                )
                plot_heat_map(axes, preview, explanation, image.size, model.classes)
        caption = (
            "Grad-CAM on the last shared feature maps, for the boxed detections of each image's "
            "rarest class. Each map is scaled to its maximum, so it shows location, not magnitude."
        )
        return ReportFigure("gradcam", "Grad-CAM for each model", caption, figure, True)

    def _select_images(self) -> list[ImageRecord]:
        annotated = [image for image in self.images if len(image.boxes)]
        ranked = select_varied_images(self.dataset, annotated, len(annotated))
        first_by_tags = {self._get_tags(image): image for image in reversed(ranked)}
        preferred = sorted(first_by_tags.values(), key=ranked.index)
        return list(dict.fromkeys([*preferred, *ranked]))[:MAX_IMAGES]

    def _get_tags(self, image: ImageRecord) -> tuple[str, ...]:
        return tuple(tag for tag, paths in self.tags.items() if image.path in paths)

    def _format_title(self, image: ImageRecord) -> str:
        return "\n".join(map(wrap_text, [image.name, *self._get_tags(image)[:2]]))

    def _build_grid(self, row_names: list[str], column_titles: list[str]) -> tuple:
        figure, grid = build_image_grid(len(row_names), len(column_titles), self.previews[0], 2.4)
        for axes, name in zip(grid[:, 0], row_names, strict=True):
            axes.set_ylabel(wrap_text(name, 22))
        for axes, title in zip(grid[0], column_titles, strict=True):
            axes.set_title(title)
        return figure, grid
