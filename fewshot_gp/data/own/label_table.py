"""A CSV file of images and their labels, as spreadsheets save it."""

import csv
import io
import re
from pathlib import Path
from typing import NamedTuple

from fewshot_gp._util.files import read_text
from fewshot_gp._util.text import composed, from_cell
from fewshot_gp.errors import FewShotError, brief

SUFFIXES = (".csv", ".tsv", ".txt")

# Of several, the first is taken.
_HEADINGS = {
    "path": ("path", "filepath", "imagepath", "filename", "file", "imagename", "image"),
    "label": ("label", "classname", "class", "category"),
    "split": ("split",),
    "group": ("group", "groupid"),
}


class Row(NamedTuple):
    """`label`, `split` and `group` may be empty."""

    line: int
    path: str
    label: str
    split: str
    group: str = ""


def read_label_rows(file: Path) -> list[Row]:
    """The rows under the header. Every cell stays text."""
    lines = io.StringIO(read_text(file)).readlines()
    start, delimiter, header, columns = _find_header(lines, file)
    reader, rows = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True), []
    first = start + 1
    try:
        for raw in reader:
            line, first, cells = first, start + reader.line_num + 1, [cell.strip() for cell in raw]
            if not any(cells) or cells == header:
                continue
            path, label, *rest = (from_cell(cells[n]) if n is not None and n < len(cells) else "" for n in columns)
            if any(cells[max(n for n, name in enumerate(header) if name) + 1 :]):
                raise FewShotError(
                    f"Line {line} of {file} has more cells than the header. "
                    f"Put double quotes around a name that holds {delimiter!r}."
                )
            if "\n" in path + label:
                raise FewShotError(f"Line {line} of {file} has a line break in a name. Is a closing quote missing?")
            if not path:
                raise FewShotError(f"Line {line} of {file} has no path. Fill it in, or delete the line.")
            rows.append(Row(line, path, composed(label), *rest))
    except csv.Error as error:
        raise FewShotError(f"Line {first} of {file} is not valid CSV: {brief(error)}") from error
    return rows


def _find_header(lines: list[str], file: Path) -> tuple[int, str, list[str], list[int | None]]:
    """The lines up to and with it, its delimiter, its cells, and the positions of the `_HEADINGS`."""
    for number, line in enumerate(lines, 1):
        for delimiter in ",;\t":
            cells = [cell.strip().strip('"') for cell in line.split(delimiter)]
            plain = [re.sub(r"[\s_-]", "", cell.casefold()) for cell in cells]
            found = [next((name for name in names if name in plain), None) for names in _HEADINGS.values()]
            if None in found[:2]:
                continue
            if twice := [name for name in found if name and plain.count(name) > 1]:
                raise FewShotError(f"{file} has two columns called {twice[0]}. Rename one.")
            return number, delimiter, cells, [plain.index(name) if name else None for name in found]
    raise FewShotError(
        f"{file} has no header that names the columns path and label. Add one, separate the columns by commas, "
        "semicolons or tabs, and save it with the encoding UTF-8."
    )


def locate(folder: Path, written: str) -> Path:
    """The file that a cell names, also if it was typed on Windows, or its accents are stored in another form."""
    if (path := folder / Path(written).expanduser()).exists():
        return path
    found = folder
    for part in Path(written.replace("\\", "/")).parts:
        if found.is_dir() and not part.isascii() and not (found / part).exists():
            part = next((other.name for other in found.iterdir() if composed(other.name) == composed(part)), part)
        found /= part
    return found
