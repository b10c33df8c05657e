"""Reading a label file in which an image may have any number of labels."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from fewshot_gp._util.text import composed
from fewshot_gp.data.own import label_table
from fewshot_gp.data.own.columns import BITS, TICKS, plain_heading, read_groups, read_splits
from fewshot_gp.data.own.exports import labels_in
from fewshot_gp.data.own.label_table import LabelRow, NoLabelColumn
from fewshot_gp.data.own.restoring import Evidence, restored_names
from fewshot_gp.data.own.tables import JSON_SUFFIXES, Table
from fewshot_gp.data.own.unlabelled import unlabelled_names
from fewshot_gp.errors import FewShotError, listing

SEPARATOR = " | "
PROBABILITY = "probability of "
"""How the heading of a label's column begins, in the files that `predict` writes."""
_SEPARATORS = "|\n;,"
_UNKNOWN = {"", "na", "n/a", "nan"}  # R and NumPy write these for an empty cell.


class Tags(NamedTuple):
    """What is known of one image's labels.

    Attributes:
        present: The labels that it has.
        absent: Those that it lacks, while any others are unknown. None if it lacks all others.
    """

    present: frozenset[str] = frozenset()
    absent: frozenset[str] | None = None

    def target(self, label: str) -> float:
        """Return 1 if the image has the `label`, 0 if it lacks it, and NaN if that is unknown."""
        if label in self.present:
            return 1
        return 0 if self.absent is None or label in self.absent else float("nan")

    def joined(self, other: "Tags", image: object) -> "Tags":
        """Return what these tags and some `other` ones of the same `image` say together."""
        present = self.present | other.present
        absent = (self.absent or frozenset()) | (other.absent or frozenset())
        if both := sorted(present & absent):
            raise FewShotError(f"{image} is given both with and without {listing(both)}. Correct one of its rows.")
        return Tags(present, None if None in (self.absent, other.absent) else absent)


def read_tag_rows(file: Path, known: Collection[str], notes: list[str]) -> list[tuple[LabelRow, Tags]]:
    """Read the rows of a label file that a person has labelled or checked.

    Args:
        file: A CSV, .xlsx or JSON file.
        known: The labels that are known already, such as a model's. None of them is ever split.
        notes: A list to which a warning is appended for whatever is restored or left out.

    Returns:
        Each row's path, split and group, with its tags.
    """
    table, found, columns = label_table.find_columns(file)
    plain = [plain_heading(heading) for heading in table.header]
    is_predicted = {"guess", "doubtful"} <= set(plain)
    known = {*known, *(composed(x.removeprefix(PROBABILITY)) for x in table.header if x.startswith(PROBABILITY))}
    if found["label"] is None and (bits := _columns_of_bits(table, columns, file, notes)):
        columns = bits
        tags: list[Tags | None] = [_of_bits(table.header, cells, columns) for _, cells in table.rows]
    elif len(columns) == 1:
        tags = _of_lists(
            table, columns[0], table.column(plain.index(str(found["path"]))), file, known, notes, is_predicted
        )
    else:
        raise NoLabelColumn(
            f"{file} has no header called labels, among {listing(table.header, 8)}. Rename the labels' column to "
            "labels, or give each label a column of 0 and 1."
        )

    def cells(heading: str | None) -> list[str]:
        return table.column(plain.index(heading)) if heading in plain else [""] * len(table.rows)

    unused = [n for n, name in enumerate(plain) if name not in found.values() and n not in columns and not is_predicted]
    names = [SEPARATOR.join(sorted(own.present)) if own else "" for own in tags]
    splits = cells(found["split"]) if found["split"] else read_splits(file, table, unused, set(names))
    groups = cells(found["group"]) if found["group"] else read_groups(file, table, unused, names)
    lines = [line for line, _ in table.rows]
    rows = list(map(LabelRow, lines, cells(found["path"]), names, splits, groups, cells("fullpath")))
    for row, own in zip(rows, tags, strict=True):
        for label in own.present if own and own.present else [""]:
            label_table.check_row(row._replace(label=label), file, known)
    if blank := [line for line, own in zip(lines, tags, strict=True) if own is None]:
        notes.append(f"Nobody has labelled these lines of {file}, which are left out: {listing(blank)}.")
    kept = [(row, own) for row, own in zip(rows, tags, strict=True) if own is not None]
    if is_predicted:
        by_line = dict(zip(lines, zip(cells("guess"), cells("checked"), strict=True), strict=True))
        kept = _checked(kept, by_line, file, known, notes)
    if not kept:
        raise FewShotError(f"{file} has no labelled image under its header.")
    return kept


def _columns_of_bits(table: Table, columns: list[int], file: Path, notes: list[str]) -> list[int]:
    """Return those of the `columns` that hold 0 and 1, and refuse any other value in them."""
    cells = {n: {cell.casefold() for cell in table.column(n)} - _UNKNOWN for n in columns}
    if len(columns) == 1 and not cells[columns[0]] <= BITS.keys():  # It holds names, which may be numbers.
        return []
    bits = [n for n in columns if not cells[n].isdisjoint(BITS)]
    for line, row in table.rows:
        if wrong := [n for n in bits if row[n].casefold() not in _UNKNOWN and row[n].casefold() not in BITS]:
            raise FewShotError(
                f"Line {line} of {file} has '{row[wrong[0]]}' under {table.header[wrong[0]]}, a column of 0 and 1. "
                "Write 0 or 1, or nothing if it is unknown. If the column is no label, delete it."
            )
    if bits and (others := [table.header[n] for n in columns if n not in bits]):
        notes.append(f"These columns of {file} have no 0 or 1, and are not taken as labels: {listing(others)}.")
    return bits


def _of_bits(header: list[str], cells: list[str], columns: list[int]) -> Tags | None:
    """Return the tags in a row of 0 and 1, or None if all its cells are empty."""
    values = {composed(header[n]): BITS[cells[n].casefold()] for n in columns if cells[n].casefold() not in _UNKNOWN}
    present = frozenset(name for name, value in values.items() if value)
    return Tags(present, frozenset(values) - present) if values else None


def _of_lists(
    table: Table,
    column: int,
    paths: list[str],
    file: Path,
    known: Collection[str],
    notes: list[str],
    is_predicted: bool,
) -> list[Tags | None]:
    """Return the tags of each row from the names in its cell, or None for a row that nobody has labelled."""
    cells = [composed(cell) for cell in table.column(column)]
    if any(cell.startswith(("[", "{")) and cell not in known for cell in cells):
        names = label_table.leaf_names([[(x,)] if x in known else labels_in(x) for x in cells], set(known))
    else:
        free = [cell for cell in cells if cell not in known]
        used = "".join(mark for mark in _SEPARATORS if any(mark in cell for cell in free))
        # A file has one separator, so that a name may hold another. People who correct answers may type any.
        names = [_split(cell, used if is_predicted else used[:1], known) for cell in cells]
        whole = {*known, *(name for own in names for name in own)}
        names = [[x for name in own for x in _as_typed_by_hand(name, whole, known)] for own in names]
        if not used and len(set(paths)) == len(paths):
            names = _split_at_spaces(cells, file, known)
    lines = {name: line for (line, _), own in reversed([*zip(table.rows, names, strict=True)]) for name in own}
    unlabelled = unlabelled_names(lines) - set(known)
    spelt = restored_names(lines, Evidence(known, typed=table.typed), file, notes)
    # JSON has [] for no label. In the labelling page's file, an empty cell is a skipped image.
    is_blank_unknown = file.suffix.lower() in JSON_SUFFIXES or any(
        label_table.REVISION_HEADING.fullmatch(heading) for heading in table.header
    )
    return [
        None
        if unlabelled & set(own) or (is_blank_unknown and not cell)
        else Tags(frozenset(spelt.get(x, x) for x in own))
        for cell, own in zip(cells, names, strict=True)
    ]


def _split(cell: str, separators: str, known: Collection[str]) -> list[str]:
    """Split a cell at each of the `separators` in turn, but never a name that is `known`."""
    if cell in known or not separators:
        return [cell] if cell else []
    return [name for part in cell.split(separators[0]) for name in _split(part.strip(), separators[1:], known)]


def _as_typed_by_hand(name: str, labels: Collection[str], known: Collection[str]) -> list[str]:
    """Split a `name` at another separator than its file's, if all its parts are `labels` elsewhere."""
    parts = _split(name, _SEPARATORS, known)
    return parts if all(part in labels for part in parts) else [name]


def _split_at_spaces(cells: list[str], file: Path, known: Collection[str]) -> list[list[str]]:
    """Split the cells at their spaces if those separate labels, as in `scab frog_eye`, and not the words of a name."""
    longer = {cell for cell in cells if " " in cell and cell not in known}
    single = {*known, *cells}
    if any(set(cell.split()) <= single or re.search(r"\w_\w", cell) for cell in longer):
        return [[cell] if cell in known else cell.split() for cell in cells]
    if unclear := sorted(cell for cell in longer if not single.isdisjoint(cell.split())):
        raise FewShotError(
            f"In {file}, '{unclear[0]}' could be one label or several. Put | between labels, "
            "or write an underscore for a space in a name."
        )
    return [[cell] if cell else [] for cell in cells]


def _checked(
    rows: list[tuple[LabelRow, Tags]],
    guesses: dict[int, tuple[str, str]],
    file: Path,
    known: Collection[str],
    notes: list[str],
) -> list[tuple[LabelRow, Tags]]:
    """Return the rows of a file of answers that were changed or ticked. `guesses` has each line's guess and tick."""
    kept = []
    for row, tags in rows:
        guess, tick = guesses[row.line]
        if tick.casefold() not in TICKS:
            raise FewShotError(f"Line {row.line} of {file} has '{tick}' under checked. Write x, or nothing.")
        is_same = row.label == composed(guess) or tags.present == set(_split(composed(guess), "|", known))
        if TICKS[tick.casefold()] or not is_same:
            kept.append((row, tags))
    advice = "Correct a row's labels, or put an x into its column checked."
    if not kept:
        raise FewShotError(f"{file} holds only a model's own guesses, which are no labels. {advice}")
    if len(kept) < len(rows):
        notes.append(f"{len(rows) - len(kept):,} rows of {file} hold the model's own guess, and are left out. {advice}")
    return kept
