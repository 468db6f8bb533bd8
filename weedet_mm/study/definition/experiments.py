"""Resolving a study's experiments: their configs and datasets, loaded once, and their digests."""

import hashlib
import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from modulefinder import ModuleFinder
from pathlib import Path
from typing import Any

from mmengine import Config

from weedet_mm.checkpoint.format import convert_to_builtin, locate_checkpoint
from weedet_mm.checkpoint.pretrained import get_init_checkpoints
from weedet_mm.checkpoint.provenance import (
    Provenance,
    load_starting_provenance,
    warn_of_trained_images,
)
from weedet_mm.config.loader import get_import_root, get_plugin_names, load_config
from weedet_mm.config.resolver import drop_keys, resolve_config, validate_config
from weedet_mm.config.settings import FREE_KEYS, Effect, select_settings
from weedet_mm.data.image_cache import ImageCache
from weedet_mm.data.splitting.leakage import warn_of_leaks
from weedet_mm.data.splitting.split_record import SplitRecord
from weedet_mm.data.structures import AnnotatedDataset, ImageRecord
from weedet_mm.datasets.weed_dataset import fill_cache
from weedet_mm.engine.data_setup import load_data, validate_has_boxes
from weedet_mm.errors import UserError, format_error
from weedet_mm.study.definition.study_file import Experiment, Study
from weedet_mm.utils.fileio import compute_file_digest

STARTING_WEIGHTS = ("load_from", "imagenet_weights")
SPLIT_SETTINGS = ("auto_split", "data", "classes", "rename", "load_from")  # most decisive first

logger = logging.getLogger(__name__)


def compute_digest(content: object) -> str:
    """Return 16 hex digits for JSON-compatible `content`, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]


@dataclass(eq=False)
class SharedDataset:
    """One loaded dataset, for all the experiments with the same data settings."""

    annotations: AnnotatedDataset
    cache: ImageCache

    @cached_property
    def digests(self) -> dict[str, str]:
        """The digest of each split's image files and annotations."""
        dataset = self.annotations

        def describe_image(image: ImageRecord) -> list[object]:
            arrays = (array.tolist() for array in (image.boxes, image.labels, image.crowd))
            return [dataset.get_relative_path(image), image.id, image.scanned.digest, *arrays]

        return {
            split: compute_digest([dataset.classes, [*map(describe_image, images)]])
            for split, images in dataset.splits.items()
        }


@dataclass(eq=False)
class ResolvedExperiment:
    """An experiment with its config resolved. Its seed is the config's own."""

    definition: Experiment
    overrides: dict[str, Any]
    cfg: Config
    data: SharedDataset

    @cached_property
    def training(self) -> dict[str, Any]:
        """All that decides what a run learns, apart from its seed."""
        cfg = self.cfg
        settings = drop_keys(convert_to_builtin(cfg), FREE_KEYS - {"patience"})
        del settings["randomness"]["seed"]
        names = [*filter(None, map(cfg.get, STARTING_WEIGHTS)), *get_init_checkpoints(cfg.model)]
        starts = [locate_checkpoint(name) for name in names]
        return dict(
            settings=settings,
            data={split: self.data.digests[split] for split in ("train", "val")},
            starting_weights=[compute_file_digest(path) for path in starts if path.is_file()],
            plugin_code=[compute_file_digest(path) for path in _find_plugin_files(cfg)],
        )


def resolve_experiments(
    study: Study, cache_directory: Path, earlier_runs: Sequence[Provenance] = ()
) -> tuple[list[ResolvedExperiment], dict[str, str]]:
    """Return the experiments that can run, and by name why each other one cannot.

    An error in a dataset raises, and so stops the study.

    Args:
        earlier_runs: The study's runs so far, whose held-out images stay held out.
    """
    datasets: dict[str, SharedDataset] = {}
    resolved, failures = [], {}
    for experiment in study.experiments:
        name, overrides = experiment.name, experiment.overrides | {"val_cfg.type": "LossValLoop"}
        try:
            cfg = validate_config(load_config(experiment.config, overrides))
            start = load_starting_provenance(cfg)
        except (UserError, OSError) as error:
            failures[name] = format_error(error)
            continue
        if cfg.get("pretrained") and not cfg.get("imagenet_weights"):
            logger.info(f"{name} has no imagenet_weights, so `pretrained` does not apply.")
            cfg.pop("pretrained")
            overrides.pop("pretrained", None)
        settings = convert_to_builtin(cfg)
        sources = [*filter(None, [start]), *_select_earlier_run(settings, earlier_runs)]
        records = [source.record for source in sources]
        data_settings = select_settings(settings, Effect.DATA)
        key = compute_digest([data_settings, [*map(SplitRecord.to_dict, records)]])
        if key not in datasets:
            cache_path = cache_directory / f"{key}.pixels"
            datasets[key] = _load_shared_dataset(cfg, records, study.split, cache_path)
        try:
            cfg = resolve_config(cfg, datasets[key].annotations, overrides)
        except UserError as error:
            failures[name] = str(error)
            continue
        if start:
            warn_of_trained_images(start, datasets[key].annotations)
        resolved.append(ResolvedExperiment(experiment, overrides, cfg, datasets[key]))
    return resolved, failures


def _select_earlier_run(settings: dict[str, Any], runs: Sequence[Provenance]) -> list[Provenance]:
    """Return the run, if any, whose automatic split was made with the most similar `settings`."""

    def compare_settings(run: Provenance) -> list[bool]:
        return [run.meta["settings"].get(name) == settings.get(name) for name in SPLIT_SETTINGS]

    candidates = [run for run in runs if compare_settings(run)[0]]
    return sorted(candidates, key=compare_settings, reverse=True)[:1]


def _load_shared_dataset(
    cfg: Config, records: list[SplitRecord], split: str, cache_path: Path
) -> SharedDataset:
    dataset, cache = load_data(cfg, records=records)
    validate_has_boxes(dataset, "train", "val", split)
    warn_of_leaks(dataset)
    fill_cache(cache, dataset.images)
    return SharedDataset(dataset, cache.to_shared_cache(cache_path))


def _find_plugin_files(cfg: Config) -> list[Path]:
    """Return the plugins, and the modules that they import from their own directories."""
    paths = set()
    for name in get_plugin_names(cfg):
        finder = ModuleFinder([get_import_root(name)], excludes=["weedet_mm"])
        finder.import_hook(name)
        paths |= {vars(module)["__file__"] for module in finder.modules.values()}
    return sorted(Path(path) for path in paths if path)
