"""Joining a folder's parts into one file."""

import csv
import itertools
import logging
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from fewshot_gp._util.outputs import Output
from fewshot_gp.api.writing import has_headings, holds_answers
from fewshot_gp.errors import FewShotError, brief, listing
from fewshot_gp.parts.folder import PartsFolder, Shard
from fewshot_gp.parts.tables import is_our_parquet, write_rows

log = logging.getLogger(__name__)


def merged_output(out: Path, command: str, inputs: Sequence[Path] = ()) -> Output:
    """Return the checked file `out`, into which a `command` that reads the `inputs` is to merge parts."""
    if out.suffix.lower() not in (".csv", ".parquet"):
        raise FewShotError(f"Parts are merged into a .csv or a .parquet file, unlike {out}.")

    def is_own_kind(file: Path) -> bool:
        return is_our_parquet(file) or holds_answers(file) or has_headings(file, [("path", "error", "full_path")], "\0")

    output = Output(out, command, is_own_kind, inputs)
    output.check()
    return output


def merge(folder: PartsFolder, output: Output) -> None:
    """Write the rows of all the parts in a `folder` to the `output` in the list's order, or say what is missing."""
    plan = folder.plan()
    form = output.path.suffix.lower().removeprefix(".")
    if output.path.resolve().is_relative_to(folder.path.resolve()):
        raise FewShotError(f"{output.path} would lie among the parts. Choose another --out.")
    if (plan["format"], form) == ("csv", "parquet"):
        raise FewShotError("These parts are CSV files, so they are merged into a .csv file. Choose another --out.")
    _require_all(folder, plan)
    parts = folder.parts()
    for (rows, file), (later, other) in itertools.pairwise(parts):
        if later.start < rows.stop:
            raise FewShotError(f"{file} and {other.name} overlap. Delete both, and run their shard again.")
    with output.writing() as scratch:
        if plan["format"] == "csv":
            _concatenate(parts, scratch)
        else:
            _convert(_tables(parts), scratch, form)
    log.info(f"The rows of {plan['images']:,} images are in {output.path}.")


def _convert(tables: Iterator[Any], target: Path, form: str) -> None:
    import pyarrow.parquet as pq  # It would slow the start of every prediction.

    first = next(tables)
    if form == "csv":
        rows = (row.values() for table in itertools.chain([first], tables) for row in table.to_pylist())
        write_rows(target, form, first.column_names, rows)
        return
    with pq.ParquetWriter(target, first.schema) as writer:
        for table in itertools.chain([first], tables):
            writer.write_table(table)


def _require_all(folder: PartsFolder, plan: dict[str, Any]) -> None:
    everything = range(plan["images"])
    gaps = folder.gaps(everything)
    missing = []
    for number in range(1, plan["shards"] + 1):
        share = Shard(number, plan["shards"]).of(everything, plan["settings"]["batch_size"])
        if count := sum(len(range(max(gap.start, share.start), min(gap.stop, share.stop))) for gap in gaps):
            missing.append(f"{number}/{plan['shards']} ({count:,} images)")
    if missing:
        raise FewShotError(
            f"These shards of {folder.path} are not finished: {listing(missing, 100)}. "
            f"Run {plan['command']} for them again, and it carries on."
        )


def _damaged(file: Path, cause: str) -> FewShotError:
    return FewShotError(f"{file} is damaged: {cause}. Delete it, and run its shard again.")


def _tables(parts: Sequence[tuple[range, Path]]) -> Iterator[Any]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    for rows, file in parts:
        try:
            table = pq.read_table(file)
        except pa.ArrowInvalid as error:
            raise _damaged(file, brief(error)) from error
        if len(table) != len(rows):
            raise _damaged(file, f"it has {len(table):,} rows, and not {len(rows):,}")
        yield table


def _concatenate(parts: Sequence[tuple[range, Path]], target: Path) -> None:
    csv.field_size_limit(2**30)  # A cell may hold an image's features.
    with target.open("w", encoding="utf-8-sig", newline="") as merged:
        for rows, file in parts:
            with file.open(encoding="utf-8-sig", newline="") as stream:
                count = sum(1 for _ in csv.reader(stream)) - 1
                if count != len(rows):
                    raise _damaged(file, f"it has {count:,} rows, and not {len(rows):,}")
                stream.seek(0)
                if rows.start:
                    next(csv.reader(iter(stream.readline, "")))
                shutil.copyfileobj(stream, merged)
