"""The files of a report, and replacing an earlier report's. Nothing here is slow to import."""

from collections.abc import Mapping
from pathlib import Path

from fewshot_gp._util.destinations import require_outside_models
from fewshot_gp._util.outputs import Output
from fewshot_gp.errors import FewShotError, listing

MARKDOWN = "results.md"
MARK = "<!-- Written by fewshot_gp.report, which replaces it and the files beside it. -->\n"

_TABLES = ("by_shots", "paired", "results", "outliers", "published", "unlike_published", "left_out")
_FIGURES = ("accuracy_by_shots", "reliability")
_FILES = (MARKDOWN, "results.tex", "by_shots.tex", *(f"{x}.csv" for x in _TABLES), *(f"{x}.png" for x in _FIGURES))


def check_report_folder(out: Path) -> None:
    """Refuse a folder in which a report would take the place of other files."""
    require_outside_models(out)
    for name in _FILES:
        _output(out, name).check()
    taken = [name for name in _FILES if (out / name).is_file() and (out / name).stat().st_size]
    if taken and not _holds_a_report(out):
        raise FewShotError(f"{out} is not a report, and its {listing(taken)} would be lost. Choose another --out.")


def replace_report(out: Path, files: Mapping[str, str | bytes]) -> None:
    """Write `files`, by name, and remove the other files of an earlier report. Edited ones are kept."""
    check_report_folder(out)
    for name in _FILES:
        if name in files:
            _output(out, name).write(files[name])
        else:
            _output(out, name).delete()


def _output(out: Path, name: str) -> Output:
    return Output(out / name, "report", recorded_with=out / MARKDOWN)


def _holds_a_report(out: Path) -> bool:
    """Earlier releases kept no record, so their reports are known by the first line of the Markdown."""
    markdown = _output(out, MARKDOWN)
    if markdown.record.digests(markdown.path):
        return True
    return markdown.path.is_file() and MARK.strip().encode() in markdown.path.read_bytes()
