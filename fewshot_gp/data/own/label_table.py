"""Reading a file of images and their labels, as spreadsheets, labelling tools and `predict` write it."""

import logging
import re
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from fewshot_gp._util import workbooks
from fewshot_gp._util.rewritten import is_rewritten
from fewshot_gp._util.text import composed
from fewshot_gp.data.own.columns import BITS, TICKS, describes_rows, plain_heading, read_groups, read_splits
from fewshot_gp.data.own.exports import Label, labels_in
from fewshot_gp.data.own.restoring import Evidence, classes_in_headings, restored_names
from fewshot_gp.data.own.tables import JSON_SUFFIXES, Table, is_error_value, read_table, refuse_error_value
from fewshot_gp.data.own.unlabelled import unlabelled_names
from fewshot_gp.errors import FewShotError, listing

log = logging.getLogger(__name__)

SUFFIXES = (".csv", ".tsv", ".txt", *workbooks.SUFFIXES, *JSON_SUFFIXES)
ROBOFLOW = "_classes.csv"
# The heading of the empty last column in a file that the labelling page wrote.
REVISION_HEADING = re.compile(r"revision (\d+-[0-9a-z]{6})")

# The headings that each kind of column may have. If a file has several of them, the first listed here is taken.
_HEADINGS = {
    "path": (
        *("path", "filepath", "imagepath", "filename", "file", "imagename", "image"),
        *("imagefile", "imgpath", "img", "imageurl", "imageid", "imgid", "fileid", "idcode", "id"),
    ),
    "label": (
        *("label", "classname", "class", "category", "labelname"),
        *("choice", "choices", "labels", "tags", "target", "taxonomy"),
    ),
    "split": ("split",),
    "group": ("group", "groupid"),
}
# Under these headings, a cell may list several labels with spaces between them.
_LISTS = ("labels", "tags")
# These headings never hold labels. They are Label Studio's own columns, pandas' index, and captions.
_NO_LABELS = {
    *("", "id", "annotationid", "annotator", "createdat", "updatedat", "leadtime", "agreement", "unnamed:0"),
    *("text", "caption", "prompt"),
}
# A file with at least two of these headings was written by the `predict` command.
_OF_PREDICT = {"confidence", "uncertainty", "abstain", "label2", "calibrated", "guess", "pvalue"}
# The columns in which `predict` names one class.
_PREDICTED_CLASS = re.compile(r"guess|label\d+")
_SET_SEPARATOR = " | "
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f]")


class LabelRow(NamedTuple):
    """One row of a label file. Every text but `path` may be empty.

    Attributes:
        line: The number of its line in the file, or of its entry in a JSON file.
        path: The image's path, as it is written.
        label: The image's class.
        split: Its split, as it is written.
        group: What it shares with images that are not independent of it, such as a patient's ID.
        full_path: The absolute path that `predict` recorded.
        is_guess: Whether the label is a model's answer that nobody checked or changed.
        is_correction: Whether somebody changed the model's answer.
    """

    line: int
    path: str
    label: str
    split: str
    group: str = ""
    full_path: str = ""
    is_guess: bool = False
    is_correction: bool = False


class NoLabelColumn(FewShotError):
    """The error for a file that has no column of paths or of labels, and so is not a label file at all."""


class _Parsed(NamedTuple):
    """A parsed label file, in which the labels that a spreadsheet has rewritten are not yet changed back.

    Attributes:
        table: The file's header and cells, as text.
        rows: The path, label, split and group of each row of the table.
        unused: The positions of the columns that give neither the path nor the label.
        unlabelled: The labels that stood for "not labelled", and that the rows no longer have.
    """

    table: Table
    rows: list[LabelRow]
    unused: list[int]
    unlabelled: set[str]


def read_label_rows(file: Path, classes: Collection[str] = ()) -> list[LabelRow]:
    """Read the rows under a label file's header. Every cell stays text, and every label as it is spelt.

    Args:
        file: A CSV, .xlsx or JSON file.
        classes: Names that are known to be single classes, even if they look like lists, as `[1]` and `a, b` do.
    """
    return _parse(file, classes).rows


def read_rows_to_learn(file: Path, classes: Collection[str], notes: list[str]) -> list[LabelRow]:
    """Read a label file's rows with their splits and groups, and restore the labels that a spreadsheet has rewritten.

    Args:
        file: A CSV, .xlsx or JSON file.
        classes: The class names that are known already, such as a model's.
        notes: A list to which a warning is appended for whatever is restored or left out.
    """
    table, rows, unused, unlabelled = _parse(file, classes)
    if unlabelled:
        notes.append(f"In {file}, {listing(sorted(unlabelled))} counts as no label. If it is a class, rename it.")
    plain = _plain(table.header)
    labels = [row.label for row in rows]
    if _heading(plain, "split") is None:
        splits = read_splits(file, table, unused, set(labels))
        rows = [row._replace(split=split) for row, split in zip(rows, splits, strict=True)]
    if _heading(plain, "group") is None:
        groups = read_groups(file, table, unused, labels)
        rows = [row._replace(group=group) for row, group in zip(rows, groups, strict=True)]
    return _restored(rows, _evidence(table, classes), file, notes)


def read_plain_table(file: Path, classes: Collection[str] = ()) -> tuple[Table, int, int]:
    """Read a label file that can be written back with more labels.

    Args:
        file: A label file with a path column and a label column, which `predict` did not write.
        classes: The class names that are known already. If any are given, a label that a spreadsheet has rewritten
            stays as it is, since the caller knows what each row had.

    Returns:
        The table, the position of its path column, and that of its label column.
    """
    table, rows, _, _ = _parse(file, classes)
    plain = _plain(table.header)
    if not _names_both(table.header) or _is_predicted(plain):
        raise FewShotError(
            f"Labels can be added only to a plain table of path and label, which {file} is not. "
            "Give it those two columns, or name a new file."
        )
    if not classes:
        notes: list[str] = []
        rows = _restored(rows, Evidence(), file, notes)
        for note in notes:
            log.warning(note)
    path, label = (plain.index(str(_heading(plain, role))) for role in ("path", "label"))
    for (_, cells), row in zip(table.rows, rows, strict=True):
        cells[label] = row.label
    return table, path, label


def holds_predictions(file: Path) -> bool:
    """Return whether a label `file` is one that a saved model has written, and not the labelling page."""
    plain = _plain(find_columns(file)[0].header)
    return _is_predicted(plain) and "rareclass" not in plain


def several_labels(place: str, labels: list[str]) -> FewShotError:
    """Return the error for an image that has more than one label.

    Args:
        place: Where the labels are, as the start of a sentence, such as "Line 3 of labels.csv".
        labels: The image's labels.
    """
    return FewShotError(
        f"{place} gives one image several labels: {listing(labels)}. If that is meant, add --data.multi_label true, "
        "or multi_label=True in Python. Otherwise keep one."
    )


def find_columns(file: Path) -> tuple[Table, dict[str, str | None], list[int]]:
    """Read a label `file`, and find its columns by their headings.

    Returns:
        The table, the normalised heading or None for each of `path`, `label`, `split` and `group`, and the positions
        of the columns that give the labels.
    """
    table = read_table(file, (_names_both, _names_a_path))
    if table is None:
        remedy = ", separate the columns by commas, semicolons or tabs, and save it with the encoding UTF-8"
        if file.suffix.lower() in workbooks.SUFFIXES:
            remedy = " to a sheet that is not hidden"
        raise NoLabelColumn(f"{file} has no header that names the columns path and label. Add one{remedy}.")
    plain = _plain(table.header)
    found = {role: _heading(plain, role) for role in _HEADINGS}
    # Roboflow's first column is the path. The others are classes, which may be called anything.
    if file.name == ROBOFLOW and _heading(plain[:1], "path") is not None:
        found = dict.fromkeys(found) | {"path": plain[0]}
    if twice := [name for name in found.values() if name and plain.count(name) > 1]:
        raise FewShotError(f"{file} has two columns called {twice[0]}. Rename one.")
    return table, found, _label_columns(file, table, found)


def _parse(file: Path, classes: Collection[str]) -> _Parsed:
    """Read a label file, find its columns by their headings, and check each row. `classes` are known class names."""
    table, found, label_columns = find_columns(file)
    plain = _plain(table.header)
    classes = {*classes, *_own_class_names(table)}
    names_by_row = leaf_names(list(_labels(file, table, label_columns, classes)), classes)
    unlabelled = unlabelled_names({name for names in names_by_row for name in names}) - classes
    predicted = _predicted_cells(table)
    rows = []
    for (line, cells), names in zip(table.rows, names_by_row, strict=True):
        cell = dict(zip(plain, cells, strict=True))
        by_role = {role: cell[heading] if heading else "" for role, heading in found.items()}
        labels = [name for name in names if name not in unlabelled]
        if len(labels) > 1:
            raise several_labels(f"Line {line} of {file}", labels)
        row = LabelRow(line, by_role["path"], labels[0] if labels else "", by_role["split"], by_role["group"])
        check_row(row, file, classes)
        rows.append(_as_predicted(row, cell, predicted, file) if _is_predicted(plain) else row)
    _refuse_joined_labels(rows, file, " " if found["label"] in _LISTS else "", classes)

    unused = [n for n, name in enumerate(plain) if name not in found.values() and n not in label_columns]
    if _is_predicted(plain):  # Its columns of classes may hold any name, and its `set` is no split.
        unused = [n for n in unused if plain[n] != "set" and not _PREDICTED_CLASS.fullmatch(plain[n])]
    return _Parsed(table, rows, unused, unlabelled)


def check_row(row: LabelRow, file: Path, classes: Collection[str]) -> None:
    """Refuse a `row` of a `file` whose path or label is broken. A label that is one of the `classes` is whole."""
    if "\n" in row.path + row.label:
        raise FewShotError(f"Line {row.line} of {file} has a line break in a name. Is a closing quote missing?")
    if _CONTROL_CHARACTER.search(row.label) and row.label not in classes:
        raise FewShotError(f"Line {row.line} of {file} has a control character in the label {row.label!r}. Remove it.")
    if not row.path:
        raise FewShotError(f"Line {row.line} of {file} has no path. Fill it in, or delete the line.")
    refuse_error_value(row.path, row.line, file)
    if row.label not in classes:
        refuse_error_value(row.label, row.line, file)
    if row.group == workbooks.UNCALCULATED:
        refuse_error_value(row.group, row.line, file)


def _restored(rows: list[LabelRow], evidence: Evidence, file: Path, notes: list[str]) -> list[LabelRow]:
    """Return the rows with the labels that a spreadsheet has rewritten changed back."""
    lines: dict[str, int] = {}
    for row in rows:
        if row.label and not row.is_guess:
            lines.setdefault(row.label, row.line)
    names = restored_names(lines, evidence, file, notes)
    return [row._replace(label=names.get(row.label, row.label)) for row in rows]


def _evidence(table: Table, classes: Collection[str]) -> Evidence:
    """Collect the true spellings of the classes from the places in a table that a spreadsheet does not rewrite."""
    plain = _plain(table.header)
    if not _is_predicted(plain):
        return Evidence(classes, typed=table.typed)
    certain = {*classes, *classes_in_headings(table.header)}
    hints = set()
    for column, heading in enumerate(plain):
        cells = set(map(composed, table.column(column)))
        if heading == "set":
            hints |= {name for cell in cells if _SET_SEPARATOR in cell for name in cell.split(_SET_SEPARATOR)}
        elif re.fullmatch(r"example\d+", heading):  # Labelled images usually lie in their classes' folders.
            hints |= {folder for cell in cells for folder in re.split(r"[/\\]", cell)[-2:-1]}
    return Evidence(certain, hints, _predicted_cells(table), table.typed)


def _predicted_cells(table: Table) -> set[str]:
    """Return the class names in the columns where `predict` writes its answers, such as `guess` and `label_2`."""
    columns = [n for n, heading in enumerate(_plain(table.header)) if _PREDICTED_CLASS.fullmatch(heading)]
    return {composed(cell) for column in columns for cell in table.column(column) if cell}


def _is_predicted(plain: list[str]) -> bool:
    """Return whether these normalised headings are those of a file that `predict` wrote."""
    return len(_OF_PREDICT.intersection(plain)) > 1


def _plain(cells: list[str]) -> list[str]:
    return [plain_heading(cell) for cell in cells]


def _heading(plain: list[str], role: str) -> str | None:
    """Return the normalised heading of the column for a role, such as `path` or `label`, or None if it has none."""
    return next((name for name in _HEADINGS[role] if name in plain), None)


def _names_a_path(cells: list[str]) -> bool:
    """Return whether a line could be the header: it has a heading for paths, and at least one other heading."""
    return _heading(_plain(cells), "path") is not None and sum(map(bool, cells)) > 1


def _names_both(cells: list[str]) -> bool:
    """Return whether a line has both a heading for paths and a heading for labels."""
    return _names_a_path(cells) and _heading(_plain(cells), "label") is not None


def _own_class_names(table: Table) -> set[str]:
    """Return the cells that fewshot_gp wrote as class names: the labelling page's labels, and `predict`'s guesses."""
    plain = _plain(table.header)
    if any(REVISION_HEADING.fullmatch(heading) for heading in table.header):
        heading = _heading(plain, "label")
    else:
        heading = "guess"
    if heading is None or heading not in plain:
        return set()
    names = {composed(cell) for cell in table.column(plain.index(heading)) if cell}
    return {name for name in names if not is_error_value(name)}


def _label_columns(file: Path, table: Table, found: dict[str, str | None]) -> list[int]:
    """Return the positions of the columns that give the labels.

    That is the column with a heading such as `label`, if there is one. Otherwise they are the columns with no other
    use: either a single column of names, or a column of 0 and 1 for each class. `found` maps each role, such as `path`,
    to its normalised heading.
    """
    plain = _plain(table.header)
    if found["label"]:
        return [plain.index(found["label"])]
    columns = [n for n, name in enumerate(plain) if name not in found.values()]
    if file.name == ROBOFLOW:
        return columns
    columns = [n for n in columns if plain[n] not in _NO_LABELS]
    return [n for n in columns if not describes_rows(table, n)] or columns


def _labels(file: Path, table: Table, columns: list[int], classes: set[str]) -> Iterator[list[Label]]:
    """Yield each row's labels, from the cell of one column, or from the headings of the columns that hold a 1."""
    is_roboflow = file.name == ROBOFLOW
    if len(columns) == 1 and not is_roboflow:
        for cell in table.column(columns[0]):
            yield [(cell,)] if composed(cell) in classes else labels_in(cell)
        return
    if not columns or any(cell.casefold() not in BITS for n in columns for cell in table.column(n)):
        raise NoLabelColumn(
            f"{file} has no header called label, among {listing(table.header, 8)}. Rename the labels' column to label, "
            "or give each class a column of 0 and 1."
        )
    for _, cells in table.rows:
        yield [(table.header[n],) for n in columns if BITS[cells[n].casefold()]]


def leaf_names(labels_by_row: list[list[Label]], classes: set[str]) -> list[list[str]]:
    """Name each label of a taxonomy by its last level, or by all levels where two labels end alike."""
    labels = {label for labels in labels_by_row for label in labels}
    leaves = Counter(label[-1] for label in labels)
    names = {}
    for label in labels:
        whole = composed(" / ".join(label))
        names[label] = whole if leaves[label[-1]] > 1 or whole in classes else composed(label[-1])
    return [[names[label] for label in labels] for labels in labels_by_row]


def _refuse_joined_labels(rows: list[LabelRow], file: Path, more_separators: str, classes: set[str]) -> None:
    """Refuse a label such as `cat|dog`, where `cat` and `dog` are labels too, unless it is one of the `classes`."""
    lines = {row.label: row.line for row in reversed(rows) if row.label}
    for label, line in reversed(lines.items()):
        parts = [part.strip() for part in re.split(f"[|;,{more_separators}]+", label) if part.strip()]
        if label not in classes and len(parts) > 1 and all(part in lines for part in parts):
            raise several_labels(f"Line {line} of {file}", parts)


def _as_predicted(row: LabelRow, cell: dict[str, str], predicted: Collection[str], file: Path) -> LabelRow:
    """Return a row that `predict` wrote, marked as a guess or a correction. `predicted` are the model's classes."""
    checked = TICKS.get(cell.get("checked", "").casefold())
    if checked is None:
        raise FewShotError(f"Line {row.line} of {file} has '{cell['checked']}' under checked. Write x, or nothing.")
    if "guess" in cell:
        guess = composed(cell["guess"])
        label = row.label
    else:  # The guess is then the first class of the prediction set.
        listed = labels_in(cell.get("set", row.label))
        guess = composed(listed[0][-1]).partition(_SET_SEPARATOR)[0] if listed else ""
        label = row.label.partition(_SET_SEPARATOR)[0]
    is_same = guess.casefold() == label.casefold() or (label not in predicted and is_rewritten(label, guess))
    return row._replace(full_path=cell.get("fullpath", ""), is_guess=is_same and not checked, is_correction=not is_same)
