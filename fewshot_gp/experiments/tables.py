"""Writing a table as Markdown, LaTeX and CSV, with users' text escaped so that none of it is taken for markup."""

import csv
import io
import itertools
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from fewshot_gp._util.text import one_line, to_cell

_SHARES = (
    "accuracy",
    "zero_shot_accuracy",
    "accuracy_answered",
    "set_coverage",
    "abstained",
    "matched",
    "catches",
    "false_alarms",
)
_WRAPPED_FROM = 50  # LaTeX wraps a column that is this many characters wide.
_LATEX = {
    **{sign: f"\\{sign}" for sign in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "]": "{]}", "*": "{*}"},
    **{"±": r"$\pm$", "τ": r"$\tau$", "→": r"$\to$"},
}
_PAST_PDFLATEX = re.compile("[^ -~À-ÏÑ-ÖØ-Ýß-ïñ-öø-ýÿ×†…–—‘’“”]")
_WRAPPED_LINE = 24  # A low estimate of the characters that fit on one line of a wrapped cell.
_LINES_A_PAGE = 36
_FLOATS_AT_ONCE = 12  # Fewer than LaTeX can keep waiting for a place.
_PREAMBLE = r"""% For \input into a document with \usepackage{booktabs, graphicx}. Without them it is only plainer.
\providecommand{\toprule}{\hline}\providecommand{\midrule}{\hline}\providecommand{\bottomrule}{\hline}
\providecommand{\resizebox}[3]{#3}
"""


def is_share(metric: str) -> bool:
    """Return whether the metric of this name is printed in percent."""
    name = metric.rpartition("/")[2]
    return name.removeprefix("balanced_").removesuffix("_low").removesuffix("_high") in _SHARES


class Value(NamedTuple):
    """A number in a table, which prints in the unit and with the digits that suit its metric.

    Attributes:
        metric: The metric's name.
        mean: The number, in the unit of `metrics.json`.
        spread: What follows the ±, if anything.
        signed: Whether a positive number gets a plus sign, as a difference does.
        bold: Whether it is printed in bold.
    """

    metric: str
    mean: float
    spread: float | None = None
    signed: bool = False
    bold: bool = False

    def __str__(self) -> str:
        scale = 1
        digits = 1 if self.metric.endswith("_seconds") else 3
        if is_share(self.metric):
            scale = 100
            digits = 2
        sign = "+" if self.signed else ""
        text = f"{scale * self.mean:{sign}.{digits}f}"
        return text if self.spread is None else f"{text} ± {scale * self.spread:.{digits}f}"


Cell = str | Value | None


class ResultTable(NamedTuple):
    """One table of a report.

    Attributes:
        name: The stem of its CSV file.
        title: Its heading.
        caption: A sentence or two. It is not escaped in Markdown, so it must not hold a user's text.
        columns: The columns' names.
        rows: The cells. Their text may come from a user, so it is escaped.
        grouped: Whether consecutive rows with the same first cell are printed as a table of their own, headed by it.
        spread: What each ± is, such as `std`, for the name of its column in a CSV file.
    """

    name: str
    title: str
    caption: str
    columns: list[str]
    rows: list[list[Cell]]
    grouped: bool = False
    spread: str = "std"

    def markdown(self) -> str:
        """Return the table as Markdown, under its heading and caption."""
        lines = [f"## {_markdown(one_line(self.title))}", "", self.caption, ""]
        for heading, part in _groups(self):
            if self.grouped:
                lines += [f"### {_markdown(heading)}", ""]
            head, *body = _texts(part, _markdown, bold="**{}**")
            for row in [head, ["---"] * len(head), *body]:
                lines.append(f"| {' | '.join(row)} |")
            lines.append("")
        return "\n".join(lines)

    def latex(self) -> str:
        """Return the table as LaTeX floats."""
        return latex_of([self])

    def csv(self) -> str:
        """Return the table as CSV, with unrounded fractions, and with a column of its own for each ±."""
        numeric = _numeric_columns(self)
        header = []
        for name, is_number in zip(self.columns, numeric, strict=True):
            header += [name, f"{name}_{self.spread}"] if is_number else [name]
        stream = io.StringIO()
        writer = csv.writer(stream, lineterminator="\n")
        writer.writerow(map(_spreadsheet, header))
        for row in self.rows:
            cells: list[object] = []
            for cell, is_number in zip(row, numeric, strict=True):
                if isinstance(cell, Value):
                    cells += [cell.mean, cell.spread]
                    continue
                cells.append(_spreadsheet(cell or ""))
                if is_number:
                    cells.append(None)
            writer.writerow(cells)
        return stream.getvalue()


def latex_of(tables: Sequence[ResultTable]) -> str:
    """Return the tables as LaTeX floats in booktabs' style, none of which is longer or wider than a page."""
    floats = [text for table in tables for heading, part in _groups(table) for text in _floats(part, heading)]
    for number in range(_FLOATS_AT_ONCE, len(floats), _FLOATS_AT_ONCE):
        floats[number] = "\\clearpage\n" + floats[number]
    return "\n".join([_PREAMBLE, *floats])


def _floats(table: ResultTable, heading: str) -> list[str]:
    """Return one LaTeX float for each page that a table, or one of its groups, takes."""
    head, *body = (" & ".join(row) + r" \\" for row in _texts(table, _latex, bold=r"{{\bfseries\boldmath {}}}"))
    alignment = _alignment(table)
    caption = f"{one_line(table.title)}. {table.caption}"
    if table.grouped:
        caption = f"{heading}. {caption}"

    pages: dict[int, list[str]] = {}
    lines_used = 0
    for row, texts in zip(body, _texts(table, str)[1:], strict=True):
        lines_used += 1
        if "p{" in alignment:
            lines_used += max(map(len, texts)) // _WRAPPED_LINE
        pages.setdefault((lines_used - 1) // _LINES_A_PAGE, []).append(row)

    floats = []
    for page, rows in pages.items():
        continued = " (Continued.)" if page else ""
        lines = [
            r"\begin{table}\centering",
            f"\\caption{{{_latex(caption)}{continued}}}\\smallskip",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            f"\\begin{{tabular}}{{{alignment}}}",
            *(r"\toprule", head, r"\midrule", *rows, r"\bottomrule"),
            r"\end{tabular}}",
            r"\end{table}",
        ]
        floats.append("\n".join(lines) + "\n")
    return floats


def _alignment(table: ResultTable) -> str:
    """Return LaTeX's column types: numbers to the right, text to the left, and long text wrapped."""
    types = ""
    columns = zip(*_texts(table, str), strict=True)
    for is_number, column in zip(_numeric_columns(table), columns, strict=True):
        if is_number:
            types += "r"
        elif table.grouped or max(map(len, column)) < _WRAPPED_FROM:
            types += "l"
        else:
            types += r"p{0.4\linewidth}"
    return types


def _groups(table: ResultTable) -> list[tuple[str, ResultTable]]:
    """Split a grouped table by its first column. Each part drops that column, and any that is empty in the part."""
    if not table.grouped:
        return [("", table)]
    parts = []
    for heading, group in itertools.groupby(table.rows, lambda row: row[0]):
        rows = list(group)
        used = [n for n in range(1, len(table.columns)) if any(row[n] for row in rows)]
        part = table._replace(columns=[table.columns[n] for n in used], rows=[[row[n] for n in used] for row in rows])
        parts.append((one_line(str(heading)), part))
    return parts


def _numeric_columns(table: ResultTable) -> list[bool]:
    return [any(isinstance(row[n], Value) for row in table.rows) for n in range(len(table.columns))]


def _texts(table: ResultTable, escape: Callable[[str], str], bold: str = "{}") -> list[list[str]]:
    """Return the header and each row as escaped text. `bold` is the format of a bold cell."""

    def text(cell: Cell) -> str:
        escaped = escape(one_line(str(cell or "")))
        return bold.format(escaped) if isinstance(cell, Value) and cell.bold else escaped

    rows: list[Sequence[Cell]] = [table.columns, *table.rows]
    return [[text(cell) for cell in row] for row in rows]


def _markdown(text: str) -> str:
    """Escape text for Markdown."""
    # An underscore inside a word is not markup, so names such as `ece_raw` are left unescaped.
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)


def _latex(text: str) -> str:
    """Escape text for LaTeX. Characters that pdfLaTeX cannot typeset are shown there as their code points."""
    escaped = text.translate(str.maketrans(_LATEX))
    return _PAST_PDFLATEX.sub(lambda x: rf"\ifdefined\Umathcode {x[0]}\else {{[U+{ord(x[0]):04X}]}}\fi{{}}", escaped)


def _spreadsheet(text: str) -> str:
    return to_cell(one_line(text))
