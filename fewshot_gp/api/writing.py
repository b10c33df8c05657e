"""Writing any model's answers as CSV, an Excel workbook, JSON lines or a text table, one answer at a time."""

import codecs
import csv
import itertools
import json
import pickle
import re
import sqlite3
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, Generic, Protocol, TextIO, TypeVar

from fewshot_gp._util import workbooks
from fewshot_gp._util.outputs import Output
from fewshot_gp._util.text import one_line, to_cell
from fewshot_gp.errors import FewShotError

_MEASURED_ROWS = 64  # A table's widths are those of its first rows, so that it need not wait for the last.
# For each kind of model, the words that the first line has in every format.
_HEADINGS = (
    ("path", "label", "confidence", "uncertainty", "abstain"),
    ("path", "score", "anomalous"),
    ("path", "labels", "doubtful", "abstain"),
)
_START_BYTES = 2**16
_ZIP_START = b"PK\3\4"


class AnyAnswer(Protocol):
    """What the answers of all kinds of model have in common."""

    @property
    def path(self) -> str | None:
        """The image's file, or None if it was given in memory."""

    @property
    def error(self) -> str | None:
        """Why the image cannot be read, or None."""


A = TypeVar("A", bound=AnyAnswer)


class Columns(ABC, Generic[A]):
    """Says how one kind of answer is written.

    Attributes:
        header: The headings of a CSV file or a workbook.
        brief_header: Those of the table for a terminal.
        brief_alignment: For each of those, `<` to align its cells on the left, or `>` on the right.
    """

    header: Sequence[str]
    brief_header: Sequence[str]
    brief_alignment: str

    @abstractmethod
    def record(self, answer: A) -> dict[str, Any]:
        """Return the fields of an `answer` as JSON values."""

    @abstractmethod
    def row(self, answer: A) -> dict[str, workbooks.Value]:
        """Return the cells of an `answer` by their headings. A missing one is empty."""

    @abstractmethod
    def brief(self, answer: A) -> list[str]:
        """Return the cells of an `answer` in the table for a terminal."""


def holds_answers(file: Path) -> bool:
    """Return whether `predict` once wrote this file, in any format. A spreadsheet may have saved it since."""
    return has_headings(file, _HEADINGS, "<title>Answers</title>")


def has_headings(file: Path, headings: Sequence[Collection[str]], title: str) -> bool:
    """Return whether a file is a table with certain headings, in any format, or one of our pages.

    Args:
        file: The file.
        headings: Sets of words. The first line must have all those of one set.
        title: The page's title element.
    """
    with file.open("rb") as stream:
        start = stream.read(_START_BYTES)
    if start.startswith(_ZIP_START):
        try:
            first_lines = [set(sheet.rows[0]) for sheet in workbooks.read_sheets(file) if sheet.rows]
        except FewShotError:
            return False  # It is another kind of archive, which the command then refuses to replace.
    else:
        is_utf_16 = start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = start.decode("utf-16" if is_utf_16 else "utf-8", errors="replace")
        if title in text and ".fsgp" in text:
            return True
        first_lines = [set(re.findall(r"\w+", text.lstrip().partition("\n")[0].lower()))]
    return any(words.issuperset(own) for words in first_lines for own in headings)


def checked_output(path: Path, command: str, header: Collection[str], title: str, inputs: Sequence[Path]) -> Output:
    """Return the file into which a command writes its table or page, after checking that it may.

    Args:
        path: The file, whose suffix gives the format.
        command: The command's name.
        header: The headings of its table, by which an earlier output is recognised.
        title: The title element of its page, for the same purpose.
        inputs: The files that the command reads.

    Raises:
        FewShotError: If the suffix names no format, or the file may not be written.
    """
    if path.suffix.lower() not in (".csv", ".xlsx", ".jsonl", ".html"):
        raise FewShotError(f"The name {path} does not say the format. End it in .csv, .xlsx, .jsonl or .html.")
    output = Output(path, command, lambda file: has_headings(file, [header], title), inputs)
    output.check()
    return output


def in_order(answers: Iterable[A], key: Callable[[A], tuple[float, float]]) -> Iterator[A]:
    """Yield answers sorted by a key, with those for unreadable images last.

    SQLite sorts them in a temporary file, so they need not fit in memory.

    Args:
        answers: The answers to sort.
        key: Gives a readable image's answer two numbers. The lowest come first, and the second breaks ties.
    """
    rows = ((x.error is not None, *(key(x) if x.error is None else (0, 0)), pickle.dumps(x)) for x in answers)
    with closing(sqlite3.connect("")) as store:
        store.execute("CREATE TABLE answers (failed, first, second, answer)")
        store.executemany("INSERT INTO answers VALUES (?, ?, ?, ?)", rows)
        for (answer,) in store.execute("SELECT answer FROM answers ORDER BY failed, first, second, rowid"):
            yield pickle.loads(answer)


def write_csv(answers: Iterable[A], stream: TextIO, columns: Columns[A]) -> None:
    """Write answers as CSV, with a header and a row for each.

    Args:
        answers: The answers, which are written as they come.
        stream: The text stream to write to. It must not translate line ends.
        columns: How they are written.
    """
    writer = csv.writer(stream)
    writer.writerow(map(to_cell, columns.header))
    for answer in answers:
        writer.writerow(map(csv_cell, columns.header, cells_of(answer, columns)))


def write_workbook(answers: Iterable[A], file: Path, columns: Columns[A]) -> None:
    """Write the table of `write_csv` as an .xlsx file, with every name in a cell of text.

    Args:
        answers: The answers.
        file: The file to write.
        columns: How they are written.
    """
    rows = (cells_of(answer, columns) for answer in answers)
    workbooks.write_sheet(file, "predictions", itertools.chain([list(columns.header)], rows))


def write_records(header: Sequence[str], rows: Iterable[Sequence[workbooks.Value]], file: Path, suffix: str) -> None:
    """Write any table into a file.

    Args:
        header: The headings.
        rows: The values under them.
        file: The file.
        suffix: The format: `.csv`, `.xlsx` or `.jsonl`.
    """
    if suffix == ".xlsx":
        workbooks.write_sheet(file, "results", itertools.chain([list(header)], rows))
    elif suffix == ".csv":
        with file.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as stream:
            csv.writer(stream).writerows(itertools.chain([header], (map(csv_cell, header, row) for row in rows)))
    else:
        lines = (json.dumps(dict(zip(header, row, strict=True)), ensure_ascii=False) + "\n" for row in rows)
        file.write_text("".join(lines), "utf-8", "backslashreplace")


def cells_of(answer: A, columns: Columns[A]) -> list[workbooks.Value]:
    """Return the value of an `answer` under each heading of its `columns`."""
    row = columns.row(answer) | _full_path(answer)
    return [row.get(heading) for heading in columns.header]


def _full_path(answer: AnyAnswer) -> dict[str, str | None]:
    """Return the column with the image's absolute path, by which the file can be trained on wherever it is moved."""
    return {"full_path": answer.path and str(Path(answer.path).absolute())}


def csv_cell(heading: str, value: object) -> str | None:
    """Return the text that a CSV file has for a `value` under that `heading`."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        # Variances lie close together near 1, so they need more digits.
        return f"{value:.9g}" if heading == "variance" else f"{value:.6f}"
    if isinstance(value, int):
        return str(value)
    return to_cell(value) if isinstance(value, str) else None


def write_json_lines(answers: Iterable[A], stream: TextIO, columns: Columns[A]) -> None:
    """Write each answer as a JSON object on its own line, with all its fields and the image's absolute path.

    Args:
        answers: The answers, which are written as they come.
        stream: The text stream to write to.
        columns: How they are written.
    """
    for answer in answers:
        stream.write(
            json.dumps(columns.record(answer) | _full_path(answer), ensure_ascii=False, allow_nan=False) + "\n"
        )


def write_table(answers: Iterable[A], stream: TextIO, columns: Columns[A]) -> None:
    """Write answers as a table with aligned columns, for a terminal.

    Args:
        answers: The answers.
        stream: The text stream to write to.
        columns: How they are written.
    """
    write_aligned(itertools.chain([columns.brief_header], map(columns.brief, answers)), stream, columns.brief_alignment)


def write_aligned(rows: Iterable[Sequence[str]], stream: TextIO, alignment: str) -> None:
    """Write rows of text in aligned columns.

    Args:
        rows: The header and the rows. The first few dozen decide the widths of the columns.
        stream: The text stream to write to.
        alignment: For each column, `<` to align it on the left, or `>` on the right.
    """
    lines = ([one_line(cell) for cell in row] for row in rows)
    first = list(itertools.islice(lines, 1 + _MEASURED_ROWS))
    widths = [max(map(len, column)) for column in zip(*first, strict=True)]
    for row in itertools.chain(first, lines):
        line = "  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(row, alignment, widths, strict=True))
        stream.write(line.rstrip() + "\n")


WRITERS: dict[str, Callable[[Iterable[Any], TextIO, Columns[Any]], None]] = {
    "csv": write_csv,
    "jsonl": write_json_lines,
    "table": write_table,
}
