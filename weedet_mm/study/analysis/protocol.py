"""An experiment's conditions and starting weights, which the report's footnotes compare."""

from pathlib import Path

from weedet_mm.checkpoint.format import convert_to_builtin
from weedet_mm.checkpoint.pretrained import get_starting_weights
from weedet_mm.study.analysis.evaluated_run import EvaluatedRun
from weedet_mm.study.definition.experiments import ResolvedExperiment, compute_digest
from weedet_mm.study.report.records import Conditions


def format_starting_weights(experiment: ResolvedExperiment) -> str | None:
    """Return the names of the pretrained weights, or None for training from scratch."""
    if (weights := get_starting_weights(experiment.cfg)) is None:
        return None
    sources = [weights] if experiment.cfg.get("load_from") else weights.split(", ")
    return ", ".join(Path(name).name if Path(name).is_file() else name for name in sources)


def build_conditions(experiment: ResolvedExperiment, runs: list[EvaluatedRun]) -> Conditions:
    """Return what must be equal in a fair comparison. The model and its optimizer may differ."""
    settings, dataset = convert_to_builtin(experiment.cfg), experiment.data.annotations
    train_cfg, loader = settings["train_cfg"], settings["train_dataloader"]
    test_cfg = settings["model"].get("test_cfg") or {}
    test_cfg = test_cfg.get("rcnn", test_cfg)
    augmentation = [
        {key: value for key, value in train_cfg["augment"].items() if key != "size"},
        [train_cfg.get(key) for key in ("mosaic", "close_mosaic_epochs")],
        [loader["sampler"], loader["dataset"]["pipeline"]],
    ]

    def format_dataset(*splits: str) -> str:
        digest = compute_digest([experiment.data.digests[split] for split in splits])
        return f"{dataset.root.name} #{digest[:6]}"

    versions = sorted({run.metrics["protocol"]["versions"]["weedet_mm"] for run in runs})
    return {
        "training data": format_dataset("train", "val"),
        "scored data": format_dataset(runs[0].run.split),
        "roles": " ".join(map("=".join, sorted(dataset.roles.items()))) or None,
        "size": settings["size"],
        "tile": settings["tile"],
        "epochs": train_cfg["max_epochs"],
        "patience": train_cfg.get("patience"),
        "batch": loader["batch_size"],
        "recipe": settings["recipe"],
        "augmentation": f"#{compute_digest(augmentation)[:6]}",
        "score floor": test_cfg.get("score_thr"),
        "NMS": test_cfg.get("nms", {}).get("iou_threshold"),
        "classes a box": "one" if test_cfg.get("multi_label") is False else "several",
        "detection cap": runs[0].max_detections,
        "weedet_mm": " and ".join(versions),
    }
