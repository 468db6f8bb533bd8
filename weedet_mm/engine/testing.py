"""`weedet test`: evaluating a checkpoint on a split."""

import logging
from collections import ChainMap
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from mmengine import Config, dist
from mmengine.dataset import pseudo_collate
from mmengine.registry import DefaultScope
from torch.utils.data import DataLoader
from tqdm import tqdm

from weedet_mm import __version__
from weedet_mm.checkpoint.format import (
    Checkpoint,
    CheckpointMeta,
    convert_to_builtin,
    load_checkpoint,
    load_weights,
    locate_checkpoint,
)
from weedet_mm.checkpoint.model_loader import move_model_to_device
from weedet_mm.checkpoint.pretrained import get_starting_weights
from weedet_mm.checkpoint.provenance import Provenance
from weedet_mm.config.loader import load_config, wrap_config_errors
from weedet_mm.config.resolver import (
    get_eval_loader_cfg,
    iter_sections,
    resolve_config,
    validate_config,
)
from weedet_mm.config.settings import Effect, select_settings
from weedet_mm.data.class_mapping import reorder_classes
from weedet_mm.device import disable_tf32, format_device
from weedet_mm.engine.data_setup import LoadedData, find_leaked_images, load_test_data
from weedet_mm.engine.distributed import init_distributed, validate_same_on_all_ranks
from weedet_mm.engine.runner.runner import build_loader
from weedet_mm.engine.saved_results import (
    METRICS_FORMAT,
    claim_free_results_directory,
    claim_results_directory,
    save_test_results,
)
from weedet_mm.engine.work_dir import METRICS_NAME, PREDICTIONS_NAME
from weedet_mm.errors import UserError
from weedet_mm.evaluation import complexity
from weedet_mm.evaluation.coco_results import merge_tile_detections, to_coco_results
from weedet_mm.evaluation.metrics import compute_metrics
from weedet_mm.evaluation.operating_point import OperatingCurves
from weedet_mm.evaluation.records import Metrics
from weedet_mm.evaluation.spraying import (
    NMS_IOU,
    SplitDetections,
    evaluate_spraying,
    validate_max_crop_hits,
)
from weedet_mm.registry import MODELS
from weedet_mm.runtime.detections import Detections
from weedet_mm.weights import get_results_directory

MAX_TIMED_IMAGES, TIMED_SECONDS = 20, 0.2
GOLDEN_RATIO = (1 + 5**0.5) / 2

logger = logging.getLogger(__name__)


def evaluate(
    config: str | Path,
    checkpoint: str | Path,
    overrides: Mapping[str, Any] | None = None,
    split: str = "test",
    work_dir: str | Path | None = None,
    launcher: str = "none",
    shared: LoadedData | None = None,
) -> Metrics:
    """Write `metrics.json` and `predictions.json`, and return the metrics.

    Data settings that neither `config` nor `overrides` has default to the checkpoint's.
    `shared` is that data, if it has been loaded already.
    """
    path = locate_checkpoint(checkpoint).resolve()
    saved = load_checkpoint(path)
    fallbacks = select_settings(saved["meta"]["settings"], Effect.DATA)
    cfg = validate_config(load_config(config, overrides, fallbacks))
    with init_distributed(launcher, cfg.device) as device, ExitStack() as stack:
        output_directory = None
        if work_dir and dist.is_main_process():  # before the work, so that a refusal is quick
            output_directory = stack.enter_context(claim_results_directory(Path(work_dir)))
        provenance = Provenance.load(path, saved["meta"])
        dataset, cache = shared or load_test_data(cfg, provenance)
        dataset = reorder_classes(dataset, saved["meta"]["dataset_meta"]["classes"], str(path))
        cfg, data = resolve_config(cfg, dataset, overrides), LoadedData(dataset, cache)
        metrics, predictions = _evaluate_split(cfg, data, split, saved, provenance, device)
        if dist.is_main_process():
            output_directory = output_directory or stack.enter_context(
                claim_free_results_directory(get_results_directory(path), metrics["protocol"])
            )
            save_test_results(output_directory, metrics, predictions)
            logger.info(f"Wrote {METRICS_NAME} and {PREDICTIONS_NAME} in {output_directory}")
    return metrics


def _evaluate_split(
    cfg: Config,
    data: LoadedData,
    split: str,
    saved: Checkpoint,
    provenance: Provenance,
    device: torch.device,
) -> tuple[Metrics, list[dict[str, Any]]]:
    dataset, meta, path = data.annotations, saved["meta"], provenance.checkpoint
    images, classes = dataset.split(split), dataset.classes
    validate_same_on_all_ranks([(image.scanned.digest, image.boxes.tobytes()) for image in images])
    if cfg.size != (training_size := meta["settings"]["size"]):
        logger.warning(f"Testing at {cfg.size} px a model that was trained at {training_size}.")

    with DefaultScope.overwrite_default_scope(cfg.default_scope), disable_tf32():
        with wrap_config_errors(cfg.filename):
            model = MODELS.build(cfg.model)
            loader = build_split_loader(cfg, data, split)
        load_weights(model, saved["state_dict"], path)
        parameter_count = complexity.count_parameters(model)
        model = move_model_to_device(complexity.fuse_model(model), device)
        detections = _run_detector(model, loader)
        val: SplitDetections | None = None
        confidence = meta.get("confidence")
        if dataset.count_boxes(val_images := dataset.splits.get("val", [])).any():
            val = images, detections
            if split != "val":
                val = val_images, _run_detector(model, build_split_loader(cfg, data, "val"))
            confidence = OperatingCurves(*val, len(classes)).find_best_confidence()
        if confidence is None:
            raise UserError(f"Neither {dataset.root} nor {path} has val metrics.")
        complexity_metrics = _measure_complexity(model, loader.dataset)

    roles = {name: dataset.roles.get(name) for name in classes}
    max_crop_hits = validate_max_crop_hits(cfg.get("max_crop_hits"))
    nms_cfgs = [part["nms"] for part in iter_sections(cfg.model.get("test_cfg")) if "nms" in part]
    nms_iou = nms_cfgs[-1].get("iou_threshold", NMS_IOU) if nms_cfgs else NMS_IOU
    spraying = evaluate_spraying(
        (images, detections), val, roles, max_crop_hits, confidence, nms_iou
    )
    options = (classes, confidence, cfg.val_evaluator.max_detections)
    leaked_paths, clean_metrics = find_leaked_images(provenance, dataset, split), None
    clean = [
        pair for pair in zip(images, detections, strict=True) if pair[0].path not in leaked_paths
    ]
    if leaked_paths and any(len(image.boxes) for image, _ in clean):
        clean_images, clean_detections = zip(*clean, strict=True)
        clean_metrics = compute_metrics(clean_images, clean_detections, *options)
        clean_metrics["photos"] = len(clean)
    protocol = dict(
        checkpoint=str(path),
        data=cfg.data or str(dataset.root),
        split=split,
        photos=len(images),
        split_made_automatically=split in dataset.automatic_splits,
        leaked_photos=[image.name for image in images if image.path in leaked_paths],
        confidence_from="val" if val else "the training run's val",
        device=format_device(device),
    )
    metrics = dict(
        **compute_metrics(images, detections, *options),
        clean=clean_metrics,
        roles=dataset.roles,
        spraying=spraying,
        params=parameter_count,
        **complexity_metrics,
        size_mb=path.stat().st_size / 1e6,
        protocol=protocol | _describe_settings(cfg, meta),
    )
    predictions = to_coco_results(images, detections, dataset.get_category_ids)
    return cast(Metrics, METRICS_FORMAT.add_version(metrics)), predictions


def _describe_settings(cfg: Config, meta: CheckpointMeta) -> dict[str, Any]:
    """Return the part of the protocol that comes from the test's and the training run's configs."""
    settings, trained = convert_to_builtin(cfg), meta["settings"]
    identity = select_settings(settings, Effect.TEST_IDENTITY)
    return dict(
        size=cfg.size,
        tile=cfg.tile,
        test_cfg=settings["model"].get("test_cfg"),
        max_detections=cfg.val_evaluator.max_detections,
        settings={name: value for name, value in identity.items() if value is not None},
        recipe=trained["recipe"],
        epochs=trained["train_cfg"]["max_epochs"],
        batch=trained["train_dataloader"]["batch_size"],
        processes=meta.get("processes", 1),
        seed=trained["randomness"]["seed"],
        started_from=get_starting_weights(Config(trained)),
        checkpoint_epoch=meta["epoch"],
        photos_seen=meta["photos_seen"],
        gflops="2 x multiply-adds for one image at `size`",
        latency="median, batch 1, float32, BatchNorm fused, letterboxed image to boxes after NMS",
        versions=dict(weedet_mm=__version__, torch=torch.__version__),
    )


def build_split_loader(cfg: Config, data: LoadedData, split: str) -> DataLoader:
    """Build a loader of `split`, in order, with the test pipeline."""
    loader_cfg = get_eval_loader_cfg(cfg, "test")
    loader_cfg["dataset"] = dict(loader_cfg["dataset"], split=split)
    loader_cfg["sampler"] = dict(type="DefaultSampler", shuffle=False, round_up=False)
    return build_loader(loader_cfg, data, seed=cfg.randomness.seed)


@torch.no_grad()
def _run_detector(model: Any, loader: Any) -> list[Detections]:
    """Return each image's detections on every rank. Each rank runs its part of the samples."""
    rank_detections = {
        sample.img_id: Detections.from_instances(sample.pred_instances)
        for batch in tqdm(loader, unit="batch", leave=False, disable=dist.get_rank() > 0 or None)
        for sample in model.test_step(batch)
    }
    by_index, samples = ChainMap(*dist.all_gather_object(rank_detections)), loader.dataset.samples
    return merge_tile_detections(samples, [by_index[index] for index in range(len(samples))])


def iter_timed_batches(dataset: Any) -> Iterator[dict[str, Any]]:
    """Yield batches of one, in golden-ratio steps, so that even the first few span the split."""
    fractions = np.arange(MAX_TIMED_IMAGES) * GOLDEN_RATIO % 1
    return (pseudo_collate([dataset[int(fraction * len(dataset))]]) for fraction in fractions)


def _measure_complexity(fused_model: Any, dataset: Any) -> dict[str, float]:
    batches = iter_timed_batches(dataset)
    first = next(batches)
    latency_ms = complexity.measure_latency_ms(
        fused_model, chain([first], batches), time_limit_seconds=TIMED_SECONDS
    )
    return dict(
        params_fused=complexity.count_parameters(fused_model),
        gflops=complexity.count_gflops(fused_model, first),
        latency_ms=latency_ms,
        fps=1000 / latency_ms,
    )
