"""The labels on disk: a CSV file that `train` reads, and beside it the classes, the skipped images and the curve."""

import csv
import functools
import io
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

from fewshot_gp._util.files import atomic, free_name, read_text, read_versioned, write_json
from fewshot_gp._util.text import composed, to_cell
from fewshot_gp.data.own.label_table import read_plain_table
from fewshot_gp.data.own.locating import locate_all
from fewshot_gp.errors import FewShotError

log = logging.getLogger(__name__)

FORMAT_VERSION = 1


class LabelStore:
    """Each change is on disk before it returns, and one that fails changes nothing. Other columns and rows stay.

    Attributes:
        labels: By the image's number in `paths`, the latest last.
        curve: For some numbers of labels, each number and the two ends of the accuracy's interval.
    """

    def __init__(self, file: Path, paths: Sequence[Path], classes: Sequence[str] = ()) -> None:
        if file.suffix.lower() != ".csv":
            raise FewShotError(f"The labels are kept in a CSV file, and {file} does not end in .csv.")
        self.file, self._notes, self.paths = file, file.with_suffix(".page.json"), paths
        self._numbers = {self._key(path): number for number, path in enumerate(paths)}
        notes = read_versioned(self._notes, FORMAT_VERSION) if self._notes.exists() else {}
        self.classes: list[str] = list(dict.fromkeys([*notes.get("classes", ()), *classes]))
        self.curve: list[list[float]] = notes.get("curve", [])
        found = (self._numbers.get(self._key(file.parent / name)) for name in notes.get("skipped", ()))
        self.skipped = {number for number in found if number is not None}
        self._read()

    def changed_elsewhere(self) -> bool:
        """Read the file again, if another program has saved it since."""
        if changed := self._stamp != self._stamp_now():
            self._read()
        return changed

    def change(self, labels: Mapping[int, str | None], skipped: bool = False) -> None:
        """None takes a label back. `skipped` says whether those images are never to be suggested."""
        rows = dict(self._rows)
        for number, label in labels.items():
            cells = [*rows.pop(number, self._blank_row(number))]
            cells[self._label] = label or ""
            if label or any(cell for column, cell in enumerate(cells) if column != self._path):
                rows[number] = cells
        now_skipped = self.skipped | labels.keys() if skipped else self.skipped - labels.keys()
        self._write(rows, self.classes, now_skipped)

    def add_class(self, name: str) -> None:
        self._write(self._rows, [*self.classes, name], self.skipped)

    def rename(self, old: str, new: str) -> None:
        rows = {key: list(cells) for key, cells in self._rows.items()}
        for cells in (cells for cells in rows.values() if composed(cells[self._label]) == old):
            cells[self._label] = new
        self._write(rows, [new if name == old else name for name in self.classes], self.skipped)

    def _read(self) -> None:
        """Rows of other images get keys below 0."""
        header, found, path, label = ["path", "label"], list[list[str]](), 0, 1
        stamp = self._stamp_now()
        if stamp is not None and read_text(self.file).strip():
            table, path, label = read_plain_table(self.file)
            header, found = table.header, [cells for _, cells in table.rows]
        rows: dict[int, list[str]] = {}
        places = locate_all(self.file, [cells[path] for cells in found], [""] * len(found)) if found else []
        for other, (cells, place) in enumerate(zip(found, places, strict=True), 1):
            number = self._numbers.get(self._key(place), -other)
            if number in rows and (labels := {rows[number][label], cells[label]} - {""}) and len(labels) > 1:
                raise FewShotError(f"{self.file} gives {cells[path]} several labels. Keep one.")
            if place.is_file():
                cells[path] = self._written(place)
            if cells[label] or number not in rows:
                rows[number] = cells
        if outside := sum(number < 0 for number in rows):
            log.warning(f"{outside:,} rows of {self.file} are of images outside the pile. They stay, and are not used.")
        self._header, self._path, self._label, self._stamp = header, path, label, stamp
        self._is_foreign = bool(found) and self.file.read_bytes() != self._content(rows)
        self._keep(rows, self.classes, self.skipped)

    def _write(self, rows: dict[int, list[str]], classes: list[str], skipped: set[int]) -> None:
        if self._is_foreign:  # A title, or another separator, would be lost.
            with atomic(copy := free_name(self.file.with_suffix(".before.csv"))) as scratch:
                scratch.write_bytes(self.file.read_bytes())
            log.info(f"{self.file} is written anew, and its earlier form is kept as {copy}.")
            self._is_foreign = False
        notes = {"classes": classes, "skipped": sorted(self._written(self.paths[n]) for n in skipped)}
        write_json(self._notes, {"format_version": FORMAT_VERSION, **notes, "curve": self.curve})
        with atomic(self.file) as scratch:
            scratch.write_bytes(self._content(rows))
        self._stamp = self._stamp_now()
        self._keep(rows, classes, skipped)

    def _keep(self, rows: dict[int, list[str]], classes: list[str], skipped: set[int]) -> None:
        self.labels = {n: composed(cells[self._label]) for n, cells in rows.items() if n >= 0 and cells[self._label]}
        self._rows, self.skipped = rows, skipped - self.labels.keys()
        self.classes = list(dict.fromkeys([*classes, *self.labels.values()]))

    def _content(self, rows: dict[int, list[str]]) -> bytes:
        csv.writer(text := io.StringIO()).writerows([*map(to_cell, cells)] for cells in (self._header, *rows.values()))
        return text.getvalue().encode("utf-8-sig")  # Without the mark, Excel garbles accents.

    def _blank_row(self, number: int) -> list[str]:
        return [self._written(self.paths[number]) * (column == self._path) for column in range(len(self._header))]

    def _written(self, path: Path) -> str:
        """From the file's folder if it lies in that, so that the two can move together."""
        folder, path = self._key(self.file).parent, self._key(path)
        text = (path.relative_to(folder) if path.is_relative_to(folder) else path).as_posix()
        return f"./{text}" if text.startswith(("~", " ")) else text

    def _key(self, path: Path) -> Path:
        """A link to an image is an image of its own, so only its folder is resolved."""
        return _resolved(path.parent.absolute()) / path.name

    def _stamp_now(self) -> tuple[int, int] | None:
        return ((found := self.file.stat()).st_mtime_ns, found.st_size) if self.file.exists() else None


@functools.lru_cache(4096)
def _resolved(folder: Path) -> Path:
    return folder.resolve()
