"""`weedet export`: converting a checkpoint to a bundle, verifying it and evaluating it."""

import logging
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from weedet_mm.checkpoint.model_loader import LoadedModel, load_model
from weedet_mm.config.settings import MAX_SIZE, MIN_SIZE, STRIDE
from weedet_mm.data.class_mapping import find_class_name
from weedet_mm.data.options import ROLES
from weedet_mm.data.structures import AnnotatedDataset, ImageRecord
from weedet_mm.data.synthetic import generate_field
from weedet_mm.deploy.export import open_weed_locator
from weedet_mm.deploy.export.converters import save_network
from weedet_mm.deploy.export.evaluation import AP_KEYS, evaluate_bundle, load_evaluation_data
from weedet_mm.deploy.export.network import build_network
from weedet_mm.deploy.export.verification import verify_export
from weedet_mm.errors import UserError
from weedet_mm.evaluation.spraying import validate_max_crop_hits
from weedet_mm.models import PixelYOLOv8Head
from weedet_mm.runtime import Detector
from weedet_mm.runtime.bundle import NETWORK_FILES, Bundle, save_bundle
from weedet_mm.runtime.images import Size
from weedet_mm.runtime.tiling import compute_tile_grid
from weedet_mm.utils.atomic_directory import create_directory_atomically, validate_new_directory
from weedet_mm.weights import get_results_directory

VERIFICATION_IMAGE_COUNT, CALIBRATION_IMAGE_COUNT = 4, 128

logger = logging.getLogger(__name__)


def export(
    checkpoint: str | Path,
    format: str,
    out: str | Path | None = None,
    size: int | tuple[int, int] | None = None,
    data: str | Path | None = None,
    int8: bool = False,
    dense: bool = False,
    roles: Mapping[str, str] | None = None,
    max_crop_hits: float | None = None,
    configs: Sequence[str | Path] = (),
    read_settings: Mapping[str, Any] | None = None,
) -> Path:
    """Write a bundle, verify it against its checkpoint, and return its directory.

    Args:
        format: "onnx", "openvino" or "ncnn".
        out: The output directory, which must be new or empty. By default, beside the checkpoint.
        size: The input size, or its height and width. By default, the training size.
        data: An annotated dataset, to evaluate the bundle and choose its score threshold.
        int8: Quantise, calibrating on the training images.
        dense: Compute a box at every anchor point, with static shapes. NCNN always does.
        roles: "crop" or "weed" by class, overriding the checkpoint's.
        max_crop_hits: Choose the threshold so that the upper confidence bound on the fraction of
            val's crop plants that are hit is at most this.
        configs: As for `load_model`.
        read_settings: For ambiguous annotations, such as `encoding`, overriding the checkpoint's.
    """
    loaded = load_model(checkpoint, configs, "cpu")
    _validate_exportable(loaded, format, int8)
    loaded = replace(loaded, roles=loaded.roles | _resolve_roles(loaded, roles or {}))
    width, height = input_size = _resolve_input_size(loaded.size if size is None else size)
    output_directory = Path(out or _get_default_directory(loaded, format, int8))
    validate_new_directory(output_directory, loaded.path)
    validate_max_crop_hits(max_crop_hits)
    if data is None and (int8 or max_crop_hits is not None):
        data = loaded.meta["settings"]["data"]
        if data is None or not Path(data).exists():
            raise UserError("--int8 and --max-crop-hits need an annotated dataset. Pass --data.")
    dataset, leaked_names = None, dict[str, list[str]]()
    if data is not None:
        dataset, leaked_names = load_evaluation_data(loaded, str(data), read_settings or {})

    metadata = (loaded.classes, loaded.roles, height, width, loaded.tile, loaded.confidence)
    nms_iou = loaded.model.test_cfg.nms.iou_threshold
    bundle = Bundle(format, *metadata, nms_iou, "float32", image_size=loaded.image_size)
    network = build_network(loaded.model, input_size, format, dense)
    with create_directory_atomically(output_directory) as directory:
        save_network(network, format, directory)
        save_bundle(directory, bundle)
        detector = Detector(directory, precision="float32")
        with _provide_verification_images(dataset) as paths:
            input_images = list(_iter_input_images(detector, paths))
        errors = verify_export(loaded.model, detector, input_images)
        logger.info("Maximum export error: {:.1g} in scores, {:.1g} px in boxes.".format(*errors))
        if dataset and int8:
            paths = _sample_paths(dataset.split("train"), CALIBRATION_IMAGE_COUNT)
            threshold = np.array([0.05], np.float32)
            calibration = [
                dict(zip(network.input_names, (image[None], threshold), strict=False))
                for image in _iter_input_images(detector, paths)
            ]
            save_network(network, format, directory, calibration)
            save_bundle(directory, bundle := replace(bundle, precision="int8"))
        if dataset:
            bundle = evaluate_bundle(directory, loaded, dataset, max_crop_hits)
            bundle = _report_leaks(bundle, leaked_names)
            save_bundle(directory, bundle)
            _log_metrics(bundle)
        if format == "ncnn":
            open_weed_locator.write_metadata(directory, bundle)
    logger.info(
        f"Wrote {output_directory}: {height}x{width}, {bundle.precision} weights, "
        f"threshold {bundle.threshold:g}."
    )
    if format == "ncnn":
        open_weed_locator.print_settings(output_directory.resolve(), bundle)
    return output_directory


def _validate_exportable(loaded: LoadedModel, format: str, int8: bool) -> None:
    if format not in NETWORK_FILES:
        raise UserError(f"format must be one of {', '.join(NETWORK_FILES)}, got {format!r}.")
    if not isinstance(getattr(loaded.model, "bbox_head", None), PixelYOLOv8Head):
        raise UserError(
            f"{loaded.path} cannot be exported: only models with YOLOv8's head can, such as RVDR "
            "and MBM. `weedet predict` runs any checkpoint."
        )
    if int8 and format == "ncnn":
        raise UserError("--int8 is for onnx and openvino. NCNN's Python package has no quantiser.")


def _resolve_roles(loaded: LoadedModel, roles: Mapping[str, str]) -> dict[str, str]:
    resolved_roles = {}
    for name, role in roles.items():
        if (class_name := find_class_name(name, loaded.classes)) is None or role not in ROLES:
            raise UserError(f"roles must map {loaded.classes} to {ROLES}, got {name}={role}.")
        resolved_roles[class_name] = role
    return resolved_roles


def _resolve_input_size(size: int | tuple[int, int]) -> Size:
    height, width = (size, size) if isinstance(size, int) else size
    if any(length % STRIDE or not MIN_SIZE <= length <= MAX_SIZE for length in (height, width)):
        raise UserError(
            f"size must be a multiple of {STRIDE} between {MIN_SIZE} and {MAX_SIZE}, "
            f"got {height}x{width}."
        )
    return width, height


def _get_default_directory(loaded: LoadedModel, format: str, int8: bool) -> Path:
    run_directory = get_results_directory(loaded.path)
    stem = run_directory.name + ("_int8" if int8 else "")
    if format == "ncnn":
        return run_directory / open_weed_locator.format_directory_name(stem)
    return run_directory / f"{stem}_{format}"


def _sample_paths(images: list[ImageRecord], count: int) -> list[Path]:
    """Return the paths of up to `count` evenly spaced `images`."""
    indices = np.unique(np.linspace(0, len(images) - 1, count).astype(int))
    return [images[index].path for index in indices]


@contextmanager
def _provide_verification_images(dataset: AnnotatedDataset | None) -> Iterator[list[Path]]:
    if dataset:
        yield _sample_paths(dataset.split("val"), VERIFICATION_IMAGE_COUNT)
        return
    with tempfile.TemporaryDirectory() as directory:
        data_root = generate_field(Path(directory), dict(val=VERIFICATION_IMAGE_COUNT))
        yield sorted(data_root.glob("images/*"))


def _iter_input_images(detector: Detector, paths: list[Path]) -> Iterator[np.ndarray]:
    for index, frame in enumerate(detector.iter_frames(paths)):
        tiles = compute_tile_grid(frame.size, detector.tile)
        yield detector.build_input_image(frame, tiles[index % len(tiles)])


def _report_leaks(bundle: Bundle, leaked_names: Mapping[str, list[str]]) -> Bundle:
    """Log the images whose scenes the checkpoint was trained on, and list them in `scores`."""
    for split, names in leaked_names.items():
        if names:
            affected = "The threshold is chosen" if split == "val" else "The metrics are computed"
            logger.warning(
                f"The split leaks: the checkpoint was trained on the scenes of {len(names)} "
                f"{split} images, such as {names[0]}. {affected} with them."
            )
    scores: Any = bundle.scores
    leaks = dict(leaked_photos=leaked_names[scores["split"]], leaked_val_photos=leaked_names["val"])
    return replace(bundle, scores=scores | leaks)


def _log_metrics(bundle: Bundle) -> None:
    metrics: Any = bundle.scores
    split = metrics["split"]
    logger.info(
        f"The export, with {bundle.precision} weights, was evaluated in "
        f"{metrics['inference_precision']} on this CPU, and the checkpoint in float32."
    )
    if metrics["mAP50"] is None:
        logger.info(
            f"The {split} split has no box, so AP is undefined. "
            f"False positives above {bundle.threshold:g}: {metrics['false_positives']}."
        )
        return
    for key in AP_KEYS:
        exported_ap, checkpoint_ap = 100 * metrics[key], 100 * metrics["checkpoint"][key]
        logger.info(
            f"{split} {key.replace('_', '-')}: {exported_ap:.2f} as exported, and "
            f"{checkpoint_ap:.2f} before ({exported_ap - checkpoint_ap:+.2f})."
        )
