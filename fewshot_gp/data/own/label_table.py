"""A file of images and their labels, as spreadsheets, labelling tools and `predict` write it."""

import ast
import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from fewshot_gp._util.text import composed
from fewshot_gp.data.own.locating import locate  # noqa: F401  (release 0.1.0 had it here)
from fewshot_gp.data.own.tables import JSON_SUFFIXES, Table, read_table
from fewshot_gp.errors import FewShotError, listing

SUFFIXES = (".csv", ".tsv", ".txt", *JSON_SUFFIXES)
ROBOFLOW = "_classes.csv"
# The heading of the empty last column in a file that the labelling page wrote.
REVISION_HEADING = re.compile(r"revision (\d+-[0-9a-z]{6})")

# Of several, the first is taken.
_HEADINGS = {
    "path": (
        *("path", "filepath", "imagepath", "filename", "file", "imagename", "image"),
        *("imagefile", "imgpath", "img", "imageurl", "imageid", "imgid", "fileid", "idcode", "id"),
    ),
    "label": ("label", "classname", "class", "category", "labelname", "choice", "choices", "labels", "tags", "target"),
    "split": ("split",),
    "group": ("group", "groupid"),
}
_LISTS = ("labels", "tags")
# Label Studio's own columns, pandas' index, and captions.
_NO_LABELS = {
    *("", "id", "annotationid", "annotator", "createdat", "updatedat", "leadtime", "agreement", "unnamed:0"),
    *("text", "caption", "prompt"),
}
_OF_PREDICT = {"confidence", "uncertainty", "abstain", "label2", "calibrated", "guess"}
_BITS = {"": False, "0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}
_CHECKED = _BITS | {"no": False, "n": False} | dict.fromkeys(("x", "y", "yes", "ok", "✓", "✔"), True)


class Row(NamedTuple):
    """All but `line` and `path` may be empty. `is_guess` marks a model's answer that nobody checked or changed."""

    line: int
    path: str
    label: str
    split: str
    group: str = ""
    full_path: str = ""
    is_guess: bool = False
    is_correction: bool = False


class NoLabelColumn(FewShotError):
    """The file is no table of labels at all."""


def read_label_rows(file: Path, classes: Collection[str] = ()) -> list[Row]:
    """Read the rows under a label file's header. Every cell stays text.

    Args:
        file: A CSV or JSON file.
        classes: Names that are known to be single classes, even if they look like lists, as `[1]` and `a, b` do.
    """
    if (table := read_table(file, (_names_both, _names_a_path))) is None:
        raise NoLabelColumn(
            f"{file} has no header that names the columns path and label. Add one, separate the columns by commas, "
            "semicolons or tabs, and save it with the encoding UTF-8."
        )
    plain = _plain(table.header)
    found = {role: _heading(plain, role) for role in _HEADINGS}
    if file.name == ROBOFLOW and _names_a_path(plain[:1] * 2):  # Its classes may be called anything.
        found = dict.fromkeys(found) | {"path": plain[0]}
    if twice := [name for name in found.values() if name and plain.count(name) > 1]:
        raise FewShotError(f"{file} has two columns called {twice[0]}. Rename one.")
    rows = []
    classes = {*classes, *_own_class_names(table)}
    for (line, cells), labels in zip(table.rows, _labels(file, table, found, classes), strict=True):
        cell = dict(zip(plain, cells, strict=True))
        path, split, group = (cell[name] if (name := found[role]) else "" for role in ("path", "split", "group"))
        if len(labels) > 1:
            raise several_labels(f"Line {line} of {file}", labels)
        if "\n" in path + (label := composed(labels[0]) if labels else ""):
            raise FewShotError(f"Line {line} of {file} has a line break in a name. Is a closing quote missing?")
        if not path:
            raise FewShotError(f"Line {line} of {file} has no path. Fill it in, or delete the line.")
        rows.append(Row(line, path, label, split, group))
        if len(_OF_PREDICT.intersection(plain)) > 1:
            rows[-1] = _as_predicted(rows[-1], cell, file)
    _refuse_joined_labels(rows, file, " " if found["label"] in _LISTS else "", classes)
    return rows


def read_plain_table(file: Path, classes: Collection[str] = ()) -> tuple[Table, int, int]:
    """Read a label file that can be written back with more labels. The arguments are those of `read_label_rows`.

    Returns:
        The table, the position of its path column, and that of its label column.
    """
    rows = read_label_rows(file, classes)
    table = read_table(file, [_names_both])
    if table is None or len(_OF_PREDICT.intersection(plain := _plain(table.header))) > 1:
        raise FewShotError(
            f"Labels can be added only to a plain table of path and label, and {file} is none. "
            "Give it those two columns, or name a new file."
        )
    path, label = (plain.index(str(_heading(plain, role))) for role in ("path", "label"))
    for (_, cells), row in zip(table.rows, rows, strict=True):
        cells[label] = row.label
    return table, path, label


def several_labels(place: str, labels: list[str]) -> FewShotError:
    return FewShotError(
        f"{place} gives one image several labels: {listing(labels)}. An image has one class here, so keep one, "
        "or give the combination a name of its own."
    )


def _plain(cells: list[str]) -> list[str]:
    return [re.sub(r"[\s_-]", "", cell.casefold()) for cell in cells]


def _heading(plain: list[str], role: str) -> str | None:
    return next((name for name in _HEADINGS[role] if name in plain), None)


def _names_a_path(cells: list[str]) -> bool:
    return _heading(_plain(cells), "path") is not None and sum(map(bool, cells)) > 1


def _names_both(cells: list[str]) -> bool:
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
    column = plain.index(heading)
    return {composed(cells[column]) for _, cells in table.rows if cells[column]}


def _labels(file: Path, table: Table, found: dict[str, str | None], classes: set[str]) -> Iterator[list[str]]:
    """Each row's: from the label column, else from the only other column, else from one column a class."""
    plain, is_roboflow = _plain(table.header), file.name == ROBOFLOW
    taken = {*found.values(), *(() if is_roboflow else _NO_LABELS)}
    columns = [plain.index(found["label"])] if found["label"] else [n for n, x in enumerate(plain) if x not in taken]
    if len(columns) == 1 and not is_roboflow:
        labels = (cells[columns[0]] for _, cells in table.rows)
        return ([label] if composed(label) in classes else _listed(label) for label in labels)
    if not columns or any(cells[n].casefold() not in _BITS for _, cells in table.rows for n in columns):
        raise NoLabelColumn(
            f"{file} has no header called label, among {listing(table.header, 8)}. Call the labels' column that, "
            "or give each class a column of 0 and 1."
        )
    columns = [n for n in columns if not (is_roboflow and plain[n] == "unlabeled")]
    return ([table.header[n] for n in columns if _BITS[cells[n].casefold()]] for _, cells in table.rows)


def _listed(cell: str) -> list[str]:
    """The names in a cell such as `["a", "b"]`, `['a']` or `{"choices": ["a", "b"]}`; or else the cell itself."""
    for parse in (json.loads, ast.literal_eval) if cell.startswith(("[", "{")) else ():
        try:
            value = parse(cell)
        except (ValueError, SyntaxError, TypeError):
            continue  # A label may be any text.
        if isinstance(value := value.get("choices") if isinstance(value, dict) else value, list):
            return [str(name) for name in value]
    return [cell] * bool(cell)


def _refuse_joined_labels(rows: list[Row], file: Path, more_separators: str, classes: set[str]) -> None:
    """Refuse a label such as `cat|dog`, where `cat` and `dog` are labels too, unless it is one of the `classes`."""
    lines = {row.label: row.line for row in reversed(rows) if row.label}
    for label, line in reversed(lines.items()):
        parts = [part.strip() for part in re.split(f"[|;,{more_separators}]+", label) if part.strip()]
        if label not in classes and len(parts) > 1 and all(part in lines for part in parts):
            raise several_labels(f"Line {line} of {file}", parts)


def _as_predicted(row: Row, cell: dict[str, str], file: Path) -> Row:
    """A row that `predict` wrote. Without a `guess` column, the guess is the first class of its set."""
    if (checked := _CHECKED.get(cell.get("checked", "").casefold())) is None:
        raise FewShotError(f"Line {row.line} of {file} has '{cell['checked']}' under checked. Write x, or nothing.")
    guess = cell.get("guess", next(iter(_listed(cell.get("set", row.label))), "").partition(" | ")[0])
    # A spreadsheet may have changed the case of TRUE, or dropped leading zeros.
    same = composed(guess).casefold().lstrip("0") == row.label.partition(" | ")[0].casefold().lstrip("0")
    same |= composed(guess) == row.label
    return row._replace(full_path=cell.get("fullpath", ""), is_guess=same and not checked, is_correction=not same)
