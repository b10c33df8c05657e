"""A table as Markdown, LaTeX and CSV. Text stays text in each."""

import csv
import io
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from fewshot_gp.text import one_line, to_cell

_SHARES = ("accuracy", "zero_shot_accuracy", "accuracy_answered", "set_coverage", "abstained", "matched")
_WRAPPED = 50  # Characters.
_LATEX = {
    **{sign: f"\\{sign}" for sign in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "]": "{]}", "*": "{*}"},
    **{"±": r"$\pm$", "τ": r"$\tau$", "→": r"$\to$"},
}


def is_share(metric: str) -> bool:
    """Whether people read the metric in percent."""
    return metric.rpartition("/")[2] in _SHARES


class Value(NamedTuple):
    """A metric's mean and its ±, as `metrics.json` has them. A `signed` one is a difference."""

    metric: str
    mean: float
    spread: float | None = None
    signed: bool = False

    def __str__(self) -> str:
        scale, digits = (100, 2) if is_share(self.metric) else (1, 1 if self.metric.endswith("_seconds") else 3)
        text = f"{scale * self.mean:{'+' * self.signed}.{digits}f}"
        return text if self.spread is None else f"{text} ± {scale * self.spread:.{digits}f}"


Cell = str | Value | None


class Table(NamedTuple):
    """`name` is for files. `caption` is our own text, and cells may be anyone's."""

    name: str
    title: str
    caption: str
    columns: list[str]
    rows: list[list[Cell]]

    def markdown(self) -> str:
        head, *body = self._lines(_markdown)
        lines = [f"| {' | '.join(row)} |" for row in [head, ["---"] * len(head), *body]]
        return "\n".join([f"## {self.title}", "", self.caption, "", *lines, ""])

    def latex(self) -> str:
        head, *body = (" & ".join(row) + r" \\" for row in self._lines(_latex))
        widths = [max(map(len, column)) for column in zip(*self._lines(str), strict=True)]
        alignment = "".join(
            "r" if numeric else "l" if width < _WRAPPED else r"p{0.4\linewidth}"
            for numeric, width in zip(self._numeric(), widths, strict=True)
        )
        lines = [f"\\begin{{tabular}}{{{alignment}}}", r"\hline", head, r"\hline", *body, r"\hline", r"\end{tabular}"]
        return "\n".join(
            [
                r"\begin{table}\centering",
                f"\\caption{{{_latex(f'{self.title}. {self.caption}')}}}",
                *lines,
                r"\end{table}",
                "",
            ]
        )

    def csv(self) -> str:
        """Numbers are unrounded fractions, and each ± has a column of its own."""
        numeric, writer = self._numeric(), csv.writer(stream := io.StringIO(), lineterminator="\n")
        names = (
            [name, f"{name}_std"] if is_number else [name]
            for name, is_number in zip(self.columns, numeric, strict=True)
        )
        writer.writerow(_spreadsheet(name) for pair in names for name in pair)
        for row in self.rows:
            cells: list[object] = []
            for cell, is_number in zip(row, numeric, strict=True):
                parts: list[object] = (
                    [cell.mean, cell.spread] if isinstance(cell, Value) else [_spreadsheet(cell or ""), None]
                )
                cells += parts[: 1 + is_number]
            writer.writerow(cells)
        return stream.getvalue()

    def _numeric(self) -> list[bool]:
        return [any(isinstance(cell, Value) for cell in column) for column in zip(*self.rows, strict=True)]

    def _lines(self, escape: Callable[[str], str]) -> list[list[str]]:
        rows: list[Sequence[Cell]] = [self.columns, *self.rows]
        return [[escape(one_line(str(cell or ""))) for cell in row] for row in rows]


def _markdown(text: str) -> str:
    # An underscore inside a word is plain, and our own names are full of them.
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)


def _latex(text: str) -> str:
    return text.translate(str.maketrans(_LATEX))


def _spreadsheet(text: str) -> str:
    return to_cell(one_line(text))
