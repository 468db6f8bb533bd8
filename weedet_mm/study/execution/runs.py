"""Each run's directory in a study, and whether its saved work still matches its inputs."""

import logging
import re
from collections import defaultdict
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, TypedDict

from weedet_mm.checkpoint.format import BEST_CHECKPOINT
from weedet_mm.checkpoint.provenance import Provenance, load_run_provenance
from weedet_mm.engine.resume import iter_setting_changes
from weedet_mm.engine.saved_results import load_metrics
from weedet_mm.engine.work_dir import METRICS_NAME, PREDICTIONS_NAME
from weedet_mm.errors import UserError
from weedet_mm.evaluation.records import Metrics
from weedet_mm.study.definition.experiments import ResolvedExperiment, compute_digest
from weedet_mm.study.definition.study_file import Study
from weedet_mm.study.directory import OUTDATED, RUNS, STUDY_FORMAT
from weedet_mm.utils.fileio import find_unused_path, write_json
from weedet_mm.utils.records import validate_record
from weedet_mm.utils.text import casefold_name

INPUTS_NAME = "inputs.json"
MAX_DIRECTORY_NAME_LENGTH = 60

logger = logging.getLogger(__name__)


class RunInputs(TypedDict):
    """The content of a run's `inputs.json`."""

    format_version: int
    training: dict[str, Any]  # `Run.identity`
    scored_on: dict[str, str]  # `Run.evaluation_digest`, by split


@dataclass(eq=False)
class Run:
    """One seed of an experiment, which is trained in `directory` and evaluated on `split`."""

    experiment: ResolvedExperiment
    seed: int
    split: str
    directory: Path
    failure: str | None = None

    def __str__(self) -> str:
        return f"{self.experiment.definition.name}, seed {self.seed}"

    @property
    def identity(self) -> dict[str, Any]:
        """Everything that determines the trained weights."""
        return dict(self.experiment.training, seed=self.seed)

    @property
    def evaluation_digest(self) -> str:
        """Changes with the evaluated images, their annotations and the classes' roles."""
        data = self.experiment.data
        return compute_digest([data.digests[self.split], data.annotations.roles])

    @property
    def results_directory(self) -> Path:
        return self.directory if self.split == "test" else self.directory / self.split

    @property
    def is_finished(self) -> bool:
        paths = (self.results_directory / METRICS_NAME, self.directory / BEST_CHECKPOINT)
        return all(path.exists() for path in paths)

    def load_metrics(self) -> Metrics:
        """Load the run's `metrics.json`."""
        return load_metrics(self.results_directory)


def load_earlier_runs(study_directory: Path) -> list[Provenance]:
    """Return the provenance of one run for each experiment that has a checkpoint."""
    directories = sorted(study_directory.glob(f"{RUNS}/*"))
    by_experiment = (map(load_run_provenance, sorted(path.glob("seed*"))) for path in directories)
    return [run for runs in by_experiment if (run := next(filter(None, runs), None))]


def plan_runs(
    study: Study, experiments: list[ResolvedExperiment], study_directory: Path
) -> dict[str, list[Run]]:
    """Return each experiment's runs. Runs that train and are evaluated alike are one object."""
    used_names: set[str] = set()
    run_by_digest: dict[str, Run] = {}
    runs_by_name = defaultdict(list)
    for experiment in experiments:
        name = experiment.definition.name
        directory = study_directory / RUNS / _reserve_directory_name(name, used_names)
        for seed in experiment.definition.seeds:
            run = Run(experiment, seed, study.split, directory / f"seed{seed}")
            digest = compute_digest([run.identity, run.evaluation_digest])
            runs_by_name[name].append(run_by_digest.setdefault(digest, run))
    return dict(runs_by_name)


def find_earlier_directories(runs: list[Run], study_directory: Path) -> dict[Run, Path]:
    """Return the directory that holds each run's saved work, under whatever name it had then."""
    directories = defaultdict(list)
    for pattern in (f"{OUTDATED}/*", f"{RUNS}/*/*"):
        for path in study_directory.glob(f"{pattern}/{INPUTS_NAME}"):
            directories[compute_digest(_load_inputs(path.parent)["training"])].append(path.parent)
    candidates = {run: directories[compute_digest(run.identity)] for run in runs}
    earlier = {}
    # Runs that train alike take one directory each, and first the one that they are planned in.
    for run in sorted(runs, key=lambda run: run.directory not in candidates[run]):
        if paths := candidates[run]:
            earlier[run] = run.directory if run.directory in paths else paths[-1]
            paths.remove(earlier[run])
    return earlier


def reconcile_directories(runs: list[Run], study_directory: Path) -> None:
    """Move matching saved work into each run's directory, and any other into `outdated`."""
    for run in runs:
        if not (run.directory / INPUTS_NAME).exists():
            if run.directory.exists() and any(run.directory.glob("[!.]*")):
                raise UserError(f"{run.directory} has no {INPUTS_NAME}, so no study created it.")
            continue
        saved_identity = _load_inputs(run.directory)["training"]
        if (saved_digest := compute_digest(saved_identity)) != compute_digest(run.identity):
            name = f"{run.directory.parent.name}_{run.directory.name}_{saved_digest}"
            target = find_unused_path(study_directory / OUTDATED / name)
            change = next(iter_setting_changes(saved_identity, run.identity), "")
            logger.info(f"The inputs of {run} have changed: {change}. The old run is in {target}")
            _move_directory(run.directory, target)
    earlier = find_earlier_directories(runs, study_directory)
    for run in runs:
        if run in earlier and not (run.directory / INPUTS_NAME).exists():
            _move_directory(earlier[run], run.directory)
        digests = _load_inputs(run.directory)["scored_on"] if run in earlier else {}
        if digests.get(run.split) != run.evaluation_digest or not run.is_finished:
            for name in (METRICS_NAME, PREDICTIONS_NAME):
                (run.results_directory / name).unlink(missing_ok=True)
            digests[run.split] = run.evaluation_digest
            inputs = RunInputs(
                format_version=STUDY_FORMAT.version, training=run.identity, scored_on=digests
            )
            write_json(run.directory / INPUTS_NAME, inputs, indent=1)


def _load_inputs(run_directory: Path) -> RunInputs:
    path = run_directory / INPUTS_NAME
    return validate_record(STUDY_FORMAT.load_json(path), RunInputs, path)


def _move_directory(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    source.rename(target)


def _reserve_directory_name(experiment_name: str, used_names: set[str]) -> str:
    """Return a name that is unique even on a case-insensitive file system, and mark it as used."""
    stem = re.sub(r"[^\w.=+-]+", "_", experiment_name)[:MAX_DIRECTORY_NAME_LENGTH].strip("._")
    candidates = ((stem or "row") + (f"_{number}" if number > 1 else "") for number in count(1))
    name = next(name for name in candidates if casefold_name(name) not in used_names)
    used_names.add(casefold_name(name))
    return name
