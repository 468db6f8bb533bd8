"""A table as CSV, Markdown and LaTeX. Each format escapes user-supplied names."""

import csv
import io
import re
from collections.abc import Iterable

from weedet_mm.study.report.cells import Table
from weedet_mm.utils.text import escape_spreadsheet_text

LATEX_ESCAPES = str.maketrans(
    {char: rf"\{char}" for char in "&%$#_{}"}
    | {char: f"{{{char}}}" for char in "[]*"}  # after \\ these would be its arguments
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "±": r"$\pm$",
        "†": r"\dag{}",
    }
)


def format_csv(table: Table) -> str:
    """Return the raw values, with one column for each value of a cell."""
    rows = [
        {
            heading + suffix: value if cell.is_number else escape_spreadsheet_text(value)
            for heading, cell in row.items()
            for suffix, value in cell.values.items()
        }
        for row in table.rows
    ]
    buffer = io.StringIO()
    writer = csv.DictWriter(buffer, list(rows[0]))
    writer.writeheader()
    writer.writerows(rows)
    return buffer.getvalue()


def format_markdown(table: Table) -> str:
    """Return the title, a pipe table and the notes."""

    def escape_text(text: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", text)

    def format_row(cells: Iterable[str]) -> str:
        return f"| {' | '.join(map(escape_text, cells))} |\n"

    separator = format_row("---:" if cell.is_number else "---" for cell in table.rows[0].values())
    body = "".join(format_row(cell.text for cell in row.values()) for row in table.rows)
    title, notes = escape_text(table.title), escape_text(" ".join(table.notes))
    return f"**{title}**\n\n{format_row(table.headings)}{separator}{body}\n{notes}\n"


def format_latex(table: Table) -> str:
    """Return a `table*` environment that uses `booktabs`."""

    def format_row(cells: Iterable[str]) -> str:
        return " & ".join(cells) + r" \\"

    def escape_text(text: str, is_number: bool = False) -> str:
        text = text.translate(LATEX_ESCAPES)
        return re.sub(r"-(?=\d)", "$-$", text) if is_number else text

    columns = "".join("r" if cell.is_number else "l" for cell in table.rows[0].values())
    lines = [
        r"% Needs \usepackage{booktabs}",
        r"\begin{table*}",
        r"\centering\footnotesize\setlength{\tabcolsep}{4pt}",
        rf"\caption{{{escape_text(table.title)}}}\label{{tab:{table.name}}}",
        rf"\begin{{tabular}}{{{columns}}}",
        r"\toprule",
        format_row(map(escape_text, table.headings)),
        r"\midrule",
        *(
            format_row(escape_text(cell.text, cell.is_number) for cell in row.values())
            for row in table.rows
        ),
        r"\bottomrule",
        r"\end{tabular}",
        rf"\par\smallskip\raggedright {escape_text(' '.join(table.notes))}",
        r"\end{table*}",
    ]
    return "\n".join(lines) + "\n"


TABLE_FORMATTERS = {".csv": format_csv, ".md": format_markdown, ".tex": format_latex}
