"""The folder of parts. Each part is named after its rows of the list, and appears whole or not at all."""

import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from fewshot_gp._util.destinations import require_outside_models, require_writable
from fewshot_gp._util.files import read_versioned, write_json
from fewshot_gp._util.locks import locked
from fewshot_gp.data.folders import is_litter
from fewshot_gp.errors import FewShotError

FORMAT_VERSION = 1
PLAN = "_plan.json"  # Readers of Parquet folders skip names that start with an underscore.
_PART = re.compile(r"part-(\d+)-(\d+)\.(csv|parquet)")
_DIFFERENCES = {
    "command": "another command",
    "model": "another model",
    "list": "another list of images",
    "format": "another --format",
    "shards": "another number of shards",
    "settings": "other options",
}


class Shard(NamedTuple):
    """The `number`-th of `total` shares of some rows, counted from 1."""

    number: int = 1
    total: int = 1

    @classmethod
    def parse(cls, text: str | None) -> "Shard":
        """Return the shard that `--shard` names. Without a `text`, it is the whole."""
        found = re.fullmatch(r"(\d+)/(\d+)", text or "1/1")
        if found is None or not 1 <= int(found[1]) <= int(found[2]):
            raise FewShotError(f"--shard must be K/N, with K from 1 to N, such as 1/8, but it is {text}.")
        return cls(int(found[1]), int(found[2]))

    def of(self, rows: range, batch_size: int) -> range:
        """Return its share of the `rows`. It ends between batches of `batch_size`, so that each is that of one run."""
        batches = -(-len(rows) // batch_size)
        start, stop = (batch_size * -(-batches * n // self.total) for n in (self.number - 1, self.number))
        return rows[start:stop]


class PartsFolder:
    """A folder with a plan, which says what its parts are of, and the parts that are finished.

    Args:
        path: The folder.
    """

    def __init__(self, path: Path) -> None:
        self.path = path

    def plan(self) -> dict[str, Any]:
        """Return the plan."""
        if not (self.path / PLAN).is_file():
            raise FewShotError(f"{self.path} has no {PLAN}. Give the --out of predict or embed with --shard.")
        return read_versioned(self.path / PLAN, FORMAT_VERSION)

    def check(self) -> None:
        """Refuse a place that is neither a folder of parts, nor free to become one."""
        require_outside_models(self.path)
        if self.path.is_file():
            raise FewShotError(f"With --shard, --out is a folder for the parts, but {self.path} is a file.")
        require_writable(self.path)
        names = [x.name for x in self.path.iterdir() if not is_litter(x.name)] if self.path.is_dir() else []
        if names and not (self.path / PLAN).exists():
            raise FewShotError(f"{self.path} holds other files than parts. Give a new folder as --out.")

    def claim(self, plan: dict[str, Any]) -> None:
        """Write the `plan`, or refuse it if the folder has another one."""
        self.path.mkdir(parents=True, exist_ok=True)
        with locked(self.path / ".plan.lock"):
            if not (self.path / PLAN).exists():
                write_json(self.path / PLAN, {"format_version": FORMAT_VERSION} | plan)
        own = self.plan()
        for key, difference in _DIFFERENCES.items():
            if own[key] != plan[key]:
                raise FewShotError(
                    f"The parts in {self.path} were made with {difference}. Repeat the command that began them, "
                    "or give a new folder as --out."
                )

    def part(self, rows: range, form: str) -> Path:
        """Return the file for a part of these `rows`, in the format `form`."""
        return self.path / f"part-{rows.start:010d}-{rows.stop:010d}.{form}"

    def parts(self) -> list[tuple[range, Path]]:
        """Return the rows and the file of each finished part, in the order of the rows."""
        matches = ((_PART.fullmatch(file.name), file) for file in sorted(self.path.iterdir()))
        return [(range(int(found[1]), int(found[2])), file) for found, file in matches if found]

    def gaps(self, rows: range) -> list[range]:
        """Return the stretches of the `rows` that no part has."""
        return list(filter(None, _gaps(rows, (own for own, _ in self.parts()))))


def _gaps(rows: range, done: Iterable[range]) -> Iterator[range]:
    start = rows.start
    for own in itertools.takewhile(lambda own: own.start < rows.stop, done):
        yield range(start, own.start)
        start = max(start, own.stop)
    yield range(start, rows.stop)
