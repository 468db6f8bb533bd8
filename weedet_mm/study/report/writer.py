"""Writing the report's files: its tables, its figures, and the HTML page that embeds them."""

import base64
import io
import logging
from collections.abc import Iterable
from itertools import chain, product
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

from weedet_mm.errors import UserError
from weedet_mm.study.directory import FIGURES, REPORT, RUNS, TABLES, open_study_directory
from weedet_mm.study.report.comparison_charts import plot_class_distribution, plot_comparison_charts
from weedet_mm.study.report.curve_charts import plot_curve_charts
from weedet_mm.study.report.footnotes import build_footnotes
from weedet_mm.study.report.records import StudyResults, load_results
from weedet_mm.study.report.spraying import plot_spraying_chart
from weedet_mm.study.report.table_formats import TABLE_FORMATTERS
from weedet_mm.study.report.tables import Tables
from weedet_mm.utils.fileio import atomic_open
from weedet_mm.visualization.style import ReportFigure, add_notes, apply_report_style, save_figure

# Only some reports have these, so an earlier report's must be deleted.
OPTIONAL_OUTPUTS = {
    TABLES: ("differences", "spraying", "by_tag"),
    FIGURES: ("differences", "spraying", "detections", "worst_misses", "gradcam"),
}
CHART_PLOTTERS = (plot_comparison_charts, plot_curve_charts, plot_spraying_chart)
FIGURE_SUFFIXES = (".pdf", ".png")

logger = logging.getLogger(__name__)


def write_report(
    results: StudyResults, directory: Path, qualitative_figures: Iterable[ReportFigure] = ()
) -> None:
    """Write `tables/`, `figures/` and `report.html` in `directory`."""
    footnotes = build_footnotes(results)
    tables = {table.name: table for table in Tables(results, footnotes)}
    for subdirectory, names in OPTIONAL_OUTPUTS.items():
        for name, suffix in product(names, [*TABLE_FORMATTERS, *FIGURE_SUFFIXES]):
            (directory / subdirectory / f"{name}{suffix}").unlink(missing_ok=True)
    for table, (suffix, format_table) in product(tables.values(), TABLE_FORMATTERS.items()):
        with atomic_open(directory / TABLES / f"{table.name}{suffix}") as file:
            file.write(format_table(table))

    figures: dict[str, dict[str, str]] = {}
    has_markers = any(label != name for name, label in footnotes.labels.items())
    with apply_report_style():
        charts = (plot(results, footnotes) for plot in CHART_PLOTTERS)
        for figure in chain([plot_class_distribution(results)], *charts, qualitative_figures):
            if figures and has_markers:  # the first figure shows no experiment
                add_notes(figure.figure, footnotes.notes)
            source = _save_and_encode(figure, directory / FIGURES)
            figures[figure.name] = dict(title=figure.title, caption=figure.caption, source=source)

    template = Environment(
        loader=PackageLoader(__package__, ""), autoescape=True, undefined=StrictUndefined
    ).get_template("report.html")
    with atomic_open(directory / REPORT) as file:
        file.write(template.render(results=results, tables=tables, figures=figures))
    logger.info(f"The report is {directory / REPORT}")


def rebuild_report(results_path: str | Path, output_directory: str | Path) -> None:
    """Write a report from `results.json` alone, so without the figures that show images."""
    results, directory = load_results(Path(results_path)), Path(output_directory)
    if (directory / RUNS).exists():
        raise UserError(f"{directory} holds a study's runs. `weedet study` writes its full report.")
    with open_study_directory(directory, allowed_path=Path(results_path)):
        try:
            write_report(results, directory)
        except (LookupError, TypeError, ValueError, ArithmeticError) as error:
            raise UserError(f"{results_path} has inconsistent results: {error!r}") from error


def _save_and_encode(figure: ReportFigure, directory: Path) -> str:
    """Save `figure` in each format, and return it as a data URL."""
    for suffix in FIGURE_SUFFIXES:
        save_figure(figure.figure, path := directory / f"{figure.name}{suffix}")
    image_format, content = "png", path.read_bytes()
    if figure.has_images:
        buffer = io.BytesIO()
        Image.open(io.BytesIO(content)).convert("RGB").save(buffer, "jpeg", quality=88)
        image_format, content = "jpeg", buffer.getvalue()
    return f"data:image/{image_format};base64,{base64.b64encode(content).decode()}"
