"""Table cells: the displayed text, and the raw values for CSV."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from statistics import mean, stdev
from typing import Any

from weedet_mm.study.report.records import Difference

MISSING_TEXT = "-"

Records = Iterable[Mapping[str, Any]]


@dataclass(frozen=True)
class Cell:
    """One displayed value, which may be several CSV columns."""

    text: str
    values: dict[str, Any] = field(default_factory=dict)  # by the suffix of the CSV heading
    is_number: bool = True


@dataclass(frozen=True)
class Table:
    """One of the report's tables. `name` is the stem of its files."""

    name: str
    title: str
    rows: list[dict[str, Cell]]  # by heading; every row has the same ones
    notes: list[str]

    @property
    def headings(self) -> list[str]:
        return list(self.rows[0])


def format_text(text: str) -> Cell:
    """Return a left-aligned cell."""
    return Cell(text, {"": text}, is_number=False)


def format_number(value: float | None, digits: int = 0) -> Cell:
    """Return a cell that displays `digits` decimals. Unless that is 0, CSV gets two more."""
    if value is None:
        return Cell(MISSING_TEXT, {"": None})
    return Cell(f"{value:,.{digits}f}", {"": round(value, digits + 2) if digits else round(value)})


def compute_mean_sd(records: Records, key: str, scale: float = 100) -> tuple[float, float]:
    """Return the mean and standard deviation of `scale * record[key]`. Each is NaN if undefined."""
    values = [scale * record[key] for record in records if record.get(key) is not None]
    return mean(values) if values else math.nan, stdev(values) if len(values) > 1 else math.nan


def format_mean_sd(records: Records, key: str, scale: float = 100) -> Cell:
    """Return `compute_mean_sd` as a cell, by default in percent."""
    average, sd = compute_mean_sd(records, key, scale)
    if math.isnan(average):
        return Cell(MISSING_TEXT, {"": None, " sd": None})
    if math.isnan(sd):
        return Cell(f"{average:.1f}", {"": round(average, 3), " sd": None})
    return Cell(f"{average:.1f} ± {sd:.1f}", {"": round(average, 3), " sd": round(sd, 3)})


def format_difference(difference: Difference | None) -> Cell:
    """Return a cell with a difference and its interval, in percentage points."""
    record: Mapping[str, Any] = difference or {}
    fractions = map(record.get, ("value", "low", "high"))
    value, low, high = (None if item is None else round(100 * item, 3) for item in fractions)
    text = MISSING_TEXT if value is None else f"{value:+.1f}"
    text += "" if low is None else f" ({low:+.1f} to {high:+.1f})"
    return Cell(text, {"": value, " low": low, " high": high})


def get_verdict(difference: Difference) -> str:
    """Return whether the interval is above 0, below it or around it."""
    low, high = difference["low"], difference["high"]
    if difference["value"] is None:
        return "no ground truth"
    if low is None or high is None:
        return "cannot tell"
    return "better" if low > 0 else "worse" if high < 0 else "within noise"
