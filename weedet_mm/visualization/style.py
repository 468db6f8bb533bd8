"""The style, layout and saving of the report's figures."""

import math
import textwrap
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from matplotlib import colormaps, rc_context, rcParams
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import get_font_names

from weedet_mm.utils.fileio import atomic_open

# Matplotlib's own font has no Chinese, Japanese or Korean. For Linux, Windows and macOS:
FALLBACK_FONTS = (
    *("Noto Sans CJK SC", "Noto Sans CJK JP", "WenQuanYi Micro Hei", "Droid Sans Fallback"),
    *("Microsoft YaHei", "Yu Gothic", "Malgun Gothic"),
    "Arial Unicode MS",
)

MAX_WIDTH = 10  # inches
DPI = 150
RC_PARAMS: Any = {
    "pdf.fonttype": 42,  # publishers reject Type 3
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}
LINE_STYLES = ("-", "--", ":", "-.")


@dataclass(frozen=True)
class ReportFigure:
    """A figure of the report. `name` is the stem of its file."""

    name: str
    title: str
    caption: str
    figure: Figure
    has_images: bool = False


def apply_report_style() -> AbstractContextManager[None]:
    """Return a context in which figures use the report's rcParams."""
    return rc_context(RC_PARAMS | get_text_settings())


def get_line_style(index: int) -> dict[str, Any]:
    """Return the colour and line style of series `index`."""
    line_style = LINE_STYLES[index // 10 % len(LINE_STYLES)]
    return dict(color=colormaps["tab10"](index % 10), linestyle=line_style)


def wrap_text(text: str, width: int = 28) -> str:
    """Wrap `text` to at most three lines of `width` characters."""
    return textwrap.fill(text, width, max_lines=3, placeholder="…")


def build_panels(
    count: int, columns: int, height: float = 2.7, **kwargs: Any
) -> tuple[Figure, list[Axes]]:
    """Build `count` axes, each `height` inches tall. `kwargs` go to `Figure.subplots`."""
    columns = min(count, columns)
    rows = math.ceil(count / columns)
    figure = Figure((min(MAX_WIDTH, 1 + 4.5 * columns), 0.6 + height * rows), layout="constrained")
    grid = list(figure.subplots(rows, columns, squeeze=False, **kwargs).flat)
    for unused in grid[count:]:
        unused.remove()
    return figure, grid[:count]


def add_legend(figure: Figure, handles: Sequence[Any], labels: Sequence[str]) -> None:
    """Add a legend above the axes, with as many columns as fit."""
    columns = max(1, int(11 * figure.get_figwidth() / (8 + max(map(len, labels)))))
    # The space: Matplotlib hides a label that starts with an underscore.
    spaced = [f" {label}" for label in labels]
    figure.legend(handles, spaced, loc="outside upper center", ncols=min(columns, len(labels)))


def add_notes(figure: Figure, notes: Sequence[str]) -> None:
    """Add footnotes below the axes."""
    text = textwrap.fill(" ".join(notes), int(17 * figure.get_figwidth()))
    figure.supxlabel(text, x=0.01, ha="left", fontsize=7, color="0.3")


def save_figure(figure: Figure, path: Path) -> None:
    """Save `figure` atomically, in the format of the suffix of `path`."""
    with atomic_open(path, "wb") as stream:
        figure.savefig(stream, format=path.suffix[1:].lower(), dpi=DPI)


def get_text_settings() -> dict[Any, Any]:
    """Return the rcParams that render any class name literally, CJK included."""
    installed = get_font_names()  # a missing one would be logged at each label
    fallbacks = [name for name in FALLBACK_FONTS if name in installed]
    return {
        "font.family": [*rcParams["font.family"], *fallbacks],
        "text.parse_math": False,  # a class name with $ in it stays text
    }
