"""The implementation of `weedet explain`."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from weedet_mm.checkpoint.model_loader import LoadedModel, load_model
from weedet_mm.data.class_mapping import find_class_name
from weedet_mm.errors import UserError
from weedet_mm.evaluation.matching import MATCH_IOU
from weedet_mm.explain.gradcam import DISPLAY_SIZE, Explanation, GradCAMExplainer
from weedet_mm.runtime.detections import Detections, compute_box_ious
from weedet_mm.runtime.images import load_image
from weedet_mm.visualization.images import build_image_grid, plot_heat_map
from weedet_mm.visualization.style import apply_report_style, save_figure

FIGURE_SUFFIXES = (".png", ".pdf", ".jpg", ".svg")


def explain(
    checkpoints: Sequence[str | Path],
    image_path: str | Path,
    output_path: str | Path,
    class_name: str | None = None,
    detection_rank: int | None = None,
    configs: Sequence[str | Path] = (),
    device: str | None = None,
) -> list[Explanation]:
    """Plot each model's heat map for an image in one row, and save the figure to `output_path`.

    Args:
        class_name: The class to explain. Default: that of the first model's top detection.
        detection_rank: Explain the first model's detection of this rank, from 1 (within
            `class_name`, if specified), and each other model's detection of the same plant.
        configs: As for `load_model`.
    """
    image_path, output_path = Path(image_path), Path(output_path)
    if output_path.suffix.lower() not in FIGURE_SUFFIXES:
        raise UserError(f"--out must end in {', '.join(FIGURE_SUFFIXES)}, got {output_path}.")
    if output_path.exists():
        raise UserError(f"{output_path} exists already. Choose another --out.")
    image = load_image(image_path)[0]
    models = [load_model(path, configs, device) for path in checkpoints]
    first, *others = explainers = [GradCAMExplainer(model, image) for model in models]
    order = np.argsort(-first.detections.scores, kind="stable")
    if class_name is not None:
        order = order[first.detections.labels[order] == _get_label(models[0], class_name)]
    needs_detection = detection_rank is not None or class_name is None
    if needs_detection and not 1 <= (detection_rank or 1) <= len(order):
        raise UserError(f"{models[0].path} has {len(order)} such detections in {image_path}.")
    if detection_rank is None:
        name = class_name or models[0].classes[first.detections.labels[order[0]]]
        explanations = [
            explainer.explain_class(_get_label(explainer.loaded, name)) for explainer in explainers
        ]
    else:
        index = int(order[detection_rank - 1])
        matches = [_match_box(first.detections.boxes[index], other.detections) for other in others]
        pairs = zip(explainers, [index, *matches], strict=True)
        explanations = [explainer.explain_detection(index) for explainer, index in pairs]

    with apply_report_style():
        display_image = load_image(image_path, DISPLAY_SIZE)[0]
        figure, (panels,) = build_image_grid(1, len(models), display_image, panel_inches=4)
        titles = _shorten_paths([model.path.resolve() for model in models])
        for axes, model, explanation, title in zip(
            panels, models, explanations, titles, strict=True
        ):
            plot_heat_map(axes, display_image, explanation, first.image_size, model.classes)
            axes.set_title(title if detection_rank else f"{title}: {name}")
        save_figure(figure, output_path)
    return explanations


def _get_label(model: LoadedModel, class_name: str) -> int:
    if (match := find_class_name(class_name, model.classes)) is None:
        raise UserError(f"{model.path} has no class {class_name!r}, only {model.classes}.")
    return model.classes.index(match)


def _match_box(box: np.ndarray, detections: Detections) -> int | None:
    """Return the index of the highest-scoring detection that overlaps `box` by `MATCH_IOU`."""
    indices = np.flatnonzero(compute_box_ious(box[None], detections.boxes)[0] >= MATCH_IOU)
    return int(indices[detections.scores[indices].argmax()]) if len(indices) else None


def _shorten_paths(paths: list[Path]) -> list[str]:
    """Return the shortest suffixes, of at least two parts, that distinguish `paths`."""
    for part_count in range(2, max(len(path.parts) for path in paths) + 1):
        suffixes = ["/".join(path.parts[-part_count:]) for path in paths]
        if len(set(suffixes)) == len(set(paths)):
            break
    return suffixes
