"""Writing rows of answers or features as Parquet or CSV."""

import csv
import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fewshot_gp._util.batching import batched
from fewshot_gp._util.text import to_cell
from fewshot_gp.api.writing import csv_cell

_ROW_GROUP = 2048
# A part may have no value in a column, so each type comes from the heading.
_TYPES = (
    (r"features_.*|prior", "features"),
    (r"confidence(_\d+)?|uncertainty|variance|score|p_value|threshold|probability of .*", "float64"),
    (r"abstain|calibrated|anomalous", "bool"),
    (r"x|y", "int64"),
    (r".*", "string"),
)


def write_rows(file: Path, form: str, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Write `rows` under a `header` into a `file`, in the format `form`: `csv` or `parquet`."""
    if form == "csv":
        with file.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as stream:
            writer = csv.writer(stream)
            writer.writerow(map(to_cell, header))
            writer.writerows(map(cell_text, header, row) for row in rows)
        return
    import pyarrow as pa  # It would slow the start of every prediction.
    import pyarrow.parquet as pq

    kinds = [next(kind for pattern, kind in _TYPES if re.fullmatch(pattern, name, re.DOTALL)) for name in header]
    types = [pa.list_(pa.float32()) if kind == "features" else pa.type_for_alias(kind) for kind in kinds]
    schema = pa.schema(zip(header, types, strict=True), {"written_by": "fewshot_gp"})
    with pq.ParquetWriter(file, schema) as writer:
        for some in batched(rows, _ROW_GROUP):
            writer.write_table(
                pa.table([list(map(_valid, column)) for column in zip(*some, strict=True)], schema=schema)
            )


def is_our_parquet(file: Path) -> bool:
    """Return whether a `file` is one that `write_rows` or a merge wrote as Parquet."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        return (pq.read_schema(file).metadata or {}).get(b"written_by") == b"fewshot_gp"
    except pa.ArrowInvalid:
        return False


def cell_text(heading: str, value: Any) -> str | None:
    """Return the text that a CSV file has for a `value` under that `heading`. Features are a JSON list."""
    if isinstance(value, np.ndarray | list):
        return json.dumps([float(f"{x:.9g}") for x in value], separators=(",", ":"))
    return csv_cell(heading, value)


def _valid(value: Any) -> Any:
    """Return a value that Parquet can hold. A file's name need not be valid Unicode."""
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value
