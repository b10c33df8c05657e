"""The predict command, once its arguments are parsed."""

import io
import logging
import os
import stat
import sys
from argparse import Namespace
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

import torch

from fewshot_gp._util import workbooks
from fewshot_gp._util.destinations import is_stream
from fewshot_gp._util.files import as_paths, value_digest
from fewshot_gp._util.outputs import Output
from fewshot_gp._util.permissions import closed_to
from fewshot_gp._util.placeholders import why_not_here
from fewshot_gp._util.progress import progress
from fewshot_gp.api.command_models import refuse_options
from fewshot_gp.api.jobs import Job, open_job
from fewshot_gp.api.writing import WRITERS, Columns, cells_of, holds_answers, write_workbook
from fewshot_gp.cli.sharding import in_parts
from fewshot_gp.errors import FewShotError, listing
from fewshot_gp.models.pile.state import admit
from fewshot_gp.parts.listing import ImageList, named_paths
from fewshot_gp.parts.tables import is_our_parquet, write_rows
from fewshot_gp.parts.working import Work
from fewshot_gp.saved import model_folder, read_description

log = logging.getLogger(__name__)

_FEW = 8
_REASONS_SHOWN = 5
_SUFFIXES = {
    ".csv": "csv",
    ".xlsx": "xlsx",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".html": "html",
    ".htm": "html",
    ".parquet": "parquet",
}


def predict(options: Namespace) -> None:
    """Label the images in `options.paths`, and print the answers or write them to `options.out`."""
    if options.shard is not None or options.devices is not None:
        refuse_options(options, ("together", "sort"), "--shard or --devices, since each part is written by itself")
        in_parts("predict", options, _work, "csv")
        return
    paths = options.paths
    out, form = _destination(options.out, options.format)
    cards = options.cards
    together = options.together
    if cards < 1:
        raise FewShotError(f"--cards must be at least 1, but it is {cards}.")
    output = None if out is None else _checked_output(out, options)
    if absent := [path for path in paths if not path.exists() and not why_not_here(path)]:
        log.warning(f"There is no file or folder {listing(absent)}.")
    total = sum(1 for _ in named_paths(paths))
    if together or options.sort == "suggest":
        admit(total, 0, torch.device("cpu"))
    if total == len(absent):
        raise FewShotError(f"There are no images in {listing(paths)}.")
    if form == "xlsx" and total >= workbooks.MOST_ROWS:
        raise FewShotError(f"An Excel sheet cannot hold a row for each of {total:,} images. Write a .csv file instead.")

    job = open_job(options)
    counts: Counter[str] = Counter()
    on_screen = out is None and sys.stdout.isatty() and not options.sort
    images = (image for path in paths for image in ([path] if path.is_dir() else named_paths([path])))
    stream = job.answers(images, quick_start=total <= _FEW and form != "html")
    answers = job.sorted(
        _counted(progress("Predicting", "image", stream, total=total, disable=on_screen), job, counts, out)
    )

    if form == "html":
        sheet = job.page(answers)
        if output is None:
            sys.stdout.write(sheet.html)
        else:
            output.write(sheet.html, closed_to(sheet.pictured, output.path))
        log.info(sheet.summary)
    else:
        _write_rows(answers, job.columns, form, output)
    if counts["unreadable"] == counts["rows"]:
        raise FewShotError("No image could be read. Each has a row with the reason.")
    if counts["unreadable"]:
        log.warning(f"{counts['unreadable']:,} of the images could not be read. Each has a row with the reason.")
    place = "" if out is None or is_stream(out) else f" They are in {out}."
    log.info(job.summary(counts["rows"] - counts["unreadable"], counts["flagged"]) + place)


def _work(options: Namespace, images: ImageList) -> Work:
    """Open the model for a share of the `images`. The parts are what is kept, so the cache is not used."""
    options.no_cache = True
    job = open_job(options)
    decisive = "top", "examples", "coverage", "abstain_rate", "max_error", "false_alarm_rate", "shares", "plane"
    settings = {name: getattr(options, name) for name in (*decisive, "precision", "batch_size")}
    support = [record.pixels_sha256 for record in job.learnt] + job.classes if options.support else None
    model = value_digest([read_description(model_folder(options.model)), support])
    return Work(
        job.columns.header, lambda paths: (cells_of(x, job.columns) for x in job.answers(paths)), model, settings
    )


def _destination(out: Path | None, form: str | None) -> tuple[Path | None, str]:
    """Return the file to write, or None for the standard output, and the format."""
    if out is not None and str(out) != "-":
        return out, form or _format_of(out)
    if form in ("xlsx", "parquet"):
        kind = "A workbook" if form == "xlsx" else "Parquet"
        raise FewShotError(f"{kind} cannot be printed. Give a file as --out, such as predictions.{form}.")
    return None, form or ("table" if out is None else "csv")


def _checked_output(out: Path, options: Namespace) -> Output:
    if out.is_dir():
        raise FewShotError(f"{out} is a folder. Give a file as --out, such as {out / 'predictions.csv'}.")
    inputs = [*as_paths(options.support), *options.paths]
    output = Output(out, "predict", lambda file: holds_answers(file) or is_our_parquet(file), inputs)
    output.check()
    return output


def _write_rows(answers: Iterable[Any], columns: Columns[Any], form: str, output: Output | None) -> None:
    """Write one row for each answer in the format `form`, to `output` or else to the standard output."""

    def write(stream: TextIO, is_file: bool) -> None:
        if form == "csv" and is_file:
            # Excel garbles accents without the byte-order mark. A program behind a pipe would trip over it.
            stream.write("\ufeff")
        WRITERS[form](answers, stream, columns)

    if output is None:
        if form != "table" and isinstance(sys.stdout, io.TextIOWrapper):
            # Windows would use its own code page, and double each carriage return.
            sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace", newline="")
        write(sys.stdout, _prints_into_a_new_file())
        return
    is_file = not is_stream(output.path) or _is_empty_file(output.path.stat())
    with output.writing() as scratch:
        if form == "xlsx":
            write_workbook(answers, scratch, columns)
        elif form == "parquet":
            write_rows(scratch, form, columns.header, (cells_of(answer, columns) for answer in answers))
        else:
            with scratch.open("w", encoding="utf-8", errors="backslashreplace", newline="") as stream:
                write(stream, is_file)


def _prints_into_a_new_file() -> bool:
    """Return whether the standard output is redirected to an empty file."""
    try:
        return _is_empty_file(os.fstat(sys.stdout.fileno()))
    except io.UnsupportedOperation:  # A notebook's or a test's stream is no file at all.
        return False


def _is_empty_file(status: os.stat_result) -> bool:
    return stat.S_ISREG(status.st_mode) and status.st_size == 0


def _format_of(out: Path) -> str:
    if out.suffix.lower() not in _SUFFIXES:
        raise FewShotError(
            f"The name {out} does not say which format to write. "
            "End it in .csv, .xlsx, .jsonl or .html, or add --format."
        )
    return _SUFFIXES[out.suffix.lower()]


def _counted(answers: Iterable[Any], job: Job, counts: Counter[str], out: Path | None) -> Iterator[Any]:
    """Yield the answers, and tally them in `counts`. If no image was readable, raise before `out` is replaced."""
    reasons = ""
    for answer in answers:
        counts.update(
            rows=1, unreadable=answer.error is not None, flagged=answer.error is None and job.needs_a_look(answer)
        )
        if answer.error is not None and counts["unreadable"] <= _REASONS_SHOWN:
            reasons += f"\n  {answer.path}: {answer.error}"
        yield answer
    if counts["unreadable"] == counts["rows"] and out is not None and out.is_file() and not is_stream(out):
        if counts["rows"] > _REASONS_SHOWN:
            reasons += f"\n  and {counts['rows'] - _REASONS_SHOWN:,} more"
        raise FewShotError(f"No image could be read, so {out} stays as it was.{reasons}")
