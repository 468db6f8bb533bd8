"""Loading a study file as a list of experiments."""

import math
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from difflib import get_close_matches
from itertools import product
from pathlib import Path
from typing import Any

from weedet_mm.config.loader import locate_config
from weedet_mm.config.settings import Effect, get_setting_names
from weedet_mm.errors import UserError
from weedet_mm.evaluation.spraying import validate_max_crop_hits
from weedet_mm.study.definition.yaml_loader import load_yaml_mapping
from weedet_mm.upstream.config_paths import PACKAGE_PREFIX
from weedet_mm.utils.text import casefold_name, normalize_name

SHARED_KEYS = {*get_setting_names(Effect.STUDY_KEY), "overrides", "grid", "seeds"}
STUDY_KEYS = {
    *SHARED_KEYS,
    *("title", "models", "baseline", "split", "tags", "device", "max_crop_hits"),
}
MODEL_KEYS = {*SHARED_KEYS, "name", "config"}
RESERVED_SETTINGS = {"seed", "randomness.seed", "work_dir", "resume", "device"}
INTEGER_KEYS = {"size", "tile", "epochs", "batch", "patience"}
DEFAULT_SEEDS = 3
MAX_RUNS = 2000


@dataclass(frozen=True)
class Experiment:
    """One row of the study's tables: a config with its overrides, run once per seed."""

    name: str
    config: Path
    overrides: dict[str, Any]
    seeds: list[int]


@dataclass(frozen=True)
class Study:
    """A study file's content, with each grid expanded."""

    title: str
    experiments: list[Experiment]
    baseline: str  # a row's name
    split: str
    tags: Path | None
    device: str | None
    max_crop_hits: float


def load_study(file: Path, flags: Mapping[str, Any] | None = None) -> Study:
    """Load `file`. `flags` replace its top-level values, with paths from the working directory."""
    values, flags = load_yaml_mapping(file), flags or {}
    try:
        values = _resolve_paths(_validate_keys(values, STUDY_KEYS), file.parent)
        return _build_study(values | _validate_keys(flags, STUDY_KEYS), file)
    except (UserError, ValueError) as error:
        raise UserError(f"{file}: {error}") from error


def _build_study(values: dict[str, Any], file: Path) -> Study:
    split = casefold_name(str(values.get("split", "test")))
    if split not in ("val", "test"):
        raise ValueError(f"split is {split!r}; choose val or test.")
    if not (listed := _as_list(values.get("models", []))):
        raise ValueError("it lists no `models`. Give the path of each one's config.")
    shared = {key: values[key] for key in SHARED_KEYS & values.keys()}
    entries = [_parse_entry(model, shared, file.parent) for model in listed]
    runs = sum(
        math.prod(map(len, [entry["row"].seeds, *entry["grid"].values()])) for entry in entries
    )
    if runs > MAX_RUNS:
        raise ValueError(f"it has {runs:,} runs, and the limit is {MAX_RUNS:,}.")
    rows = _assign_names([row for entry in entries for row in _expand_grid(entry)])
    baseline = rows[0]
    if "baseline" in values:
        rows, baseline = _select_baseline(rows, values["baseline"], shared, file.parent)
    tags = Path(values["tags"]) if "tags" in values else None
    title = normalize_name(values.get("title", file.stem))
    max_crop_hits = validate_max_crop_hits(values.get("max_crop_hits"))
    return Study(title, rows, baseline.name, split, tags, values.get("device"), max_crop_hits)


def _validate_keys(values: Mapping[Any, Any], keys: set[str]) -> dict[str, Any]:
    settings = {
        casefold_name(str(key)).strip(): value for key, value in values.items() if value is not None
    }
    for key in settings.keys() - keys:
        close = get_close_matches(key, keys, n=1)
        hint = f"Did you mean {close[0]}?" if close else "A config's keys go under `overrides`."
        raise ValueError(f"`{key}` is not a key here. {hint}")
    quoted = {key for key in settings.keys() & INTEGER_KEYS if str(settings[key]).isdecimal()}
    return settings | {key: int(settings[key]) for key in quoted}


def _resolve_path(text: object, directory: Path) -> str:
    """Beside the study file if it is there, and otherwise from the working directory."""
    name = str(text).strip().replace("\\", "/")
    if name.startswith(PACKAGE_PREFIX):
        return name
    path = Path(name).expanduser()
    return str(directory / path if (directory / path).exists() else path)


def _resolve_paths(settings: dict[str, Any], directory: Path) -> dict[str, Any]:
    paths = settings.keys() & {"data", "tags", "config"}
    return settings | {key: _resolve_path(settings[key], directory) for key in paths}


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _get_mapping(settings: Mapping[str, Any], key: str) -> dict[str, Any]:
    if not isinstance(value := settings.get(key, {}), dict):
        raise ValueError(f"`{key}` takes lines of `setting: value`, not {value!r}.")
    if reserved := sorted(RESERVED_SETTINGS.intersection(value)):
        raise ValueError(f"`{key}` cannot set {reserved[0]}: the study sets it for each run.")
    return {str(name): item for name, item in value.items()}


def _parse_seeds(values: Any) -> list[int]:
    """A list of seeds, or how many to count from 0."""
    words = re.findall(r"[^\s,;]+", " ".join(map(str, _as_list(values))))
    if words and all(word.isdecimal() for word in words):
        seeds = list(dict.fromkeys(map(int, words)))
        if isinstance(values, list) or len(words) > 1:
            return seeds
        if seeds[0]:
            return list(range(min(seeds[0], MAX_RUNS + 1)))
    raise ValueError(f"seeds is {values!r}. Give a list such as [0, 1, 2], or how many, from 1.")


def _parse_entry(model: Any, shared: dict[str, Any], directory: Path) -> dict[str, Any]:
    """Merge a model's settings over the study's."""
    entry = _validate_keys(model if isinstance(model, dict) else dict(config=model), MODEL_KEYS)
    if "config" not in entry:
        raise ValueError(f"the model {model!r} has no `config`.")
    entry, overrides, grid = _resolve_paths(entry, directory), dict[str, Any](), dict[str, list]()
    for level in (shared, entry):
        overrides |= _get_mapping(level, "overrides")
        overrides |= {
            key: level[key] for key in SHARED_KEYS - {"overrides", "grid", "seeds"} if key in level
        }
        grid = {key: values for key, values in grid.items() if key not in _list_keys(level)}
        grid |= {key: _as_list(values) for key, values in _get_mapping(level, "grid").items()}
    if [] in grid.values():
        raise ValueError("a key of `grid` lists no values.")
    if "data" in grid:
        grid["data"] = [_resolve_path(value, directory) for value in grid["data"]]
    seeds = _parse_seeds((shared | entry).get("seeds", DEFAULT_SEEDS))
    config = locate_config(entry["config"]).resolve()
    return dict(
        row=Experiment(normalize_name(entry.get("name", "")), config, overrides, seeds), grid=grid
    )


def _list_keys(level: dict[str, Any]) -> set[str]:
    return {*level, *level.get("overrides", {})}


def _expand_grid(entry: dict[str, Any]) -> list[tuple[Experiment, str]]:
    """A row for each point of the grid, with the words that tell it apart."""
    row, grid = entry["row"], entry["grid"]
    last_parts = [key.rpartition(".")[2] for key in grid]
    labels = last_parts if len(set(last_parts)) == len(grid) else list(grid)
    return [
        (
            replace(row, overrides=row.overrides | dict(zip(grid, values, strict=True))),
            "".join(f" {label}={value}" for label, value in zip(labels, values, strict=True)),
        )
        for values in product(*grid.values())
    ]


def _assign_names(rows: list[tuple[Experiment, str]]) -> list[Experiment]:
    stems = Counter(config.stem for config in {row.config for row, _ in rows})
    named = []
    for row, suffix in rows:
        prefix = f"{row.config.parent.name}/" if stems[row.config.stem] > 1 else ""
        named.append(replace(row, name=(row.name or prefix + row.config.stem) + suffix))
    for name, count in Counter(row.name for row in named).items():
        if count > 1:
            raise ValueError(f"{count} rows are called {name!r}. Give each a unique `name`.")
    return named


def _select_baseline(
    rows: list[Experiment], values: Any, shared: dict[str, Any], directory: Path
) -> tuple[list[Experiment], Experiment]:
    """The row of that name, or the only one of that config. Otherwise a new first row."""
    for row in rows:
        if casefold_name(row.name) == casefold_name(normalize_name(values)):
            return rows, row
    if not isinstance(values, dict) and not str(values).strip().endswith(".py"):
        names = ", ".join(row.name for row in rows)
        raise ValueError(f"the baseline {values!r} is neither a config nor one of: {names}.")
    new = _parse_entry(values, shared | dict(grid={}), directory)["row"]
    same = [row for row in rows if row.config == new.config]
    if len(same) == 1 and not isinstance(values, dict):
        return rows, same[0]
    if not new.name and any(row.name == new.config.stem for row in rows):
        new = replace(new, name=f"{new.config.stem} (baseline)")
    rows = _assign_names([(row, "") for row in [new, *rows]])
    return rows, rows[0]
