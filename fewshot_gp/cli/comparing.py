"""The compare command, once its arguments are parsed."""

import logging
import sys
from argparse import Namespace
from pathlib import Path

from fewshot_gp._util.outputs import Output
from fewshot_gp._util.permissions import closed_to
from fewshot_gp._util.templates import html_template
from fewshot_gp.api.comparison import Comparison, compare_models
from fewshot_gp.api.example_files import ExampleFiles
from fewshot_gp.api.explaining.pages import Thumbnails
from fewshot_gp.api.jobs import open_job
from fewshot_gp.api.writing import checked_output, write_aligned, write_records
from fewshot_gp.cli.options import usual_answer_options
from fewshot_gp.images.scans import Scans
from fewshot_gp.saved import model_folder, model_names, read_description

log = logging.getLogger(__name__)

_HEADER = ("path", "change", "truth", "first", "second")
_TITLE = "<title>Two models compared</title>"
_MOST_PICTURES = 100  # Of the fixed images, and of the broken ones.
_SIDE = 200


def compare(options: Namespace) -> None:
    """Compare two saved models on labelled images, print the result, and write any `options.out`."""
    output = None
    if options.out is not None:
        output = checked_output(options.out, "compare", _HEADER, _TITLE, options.labelled)
    folders = [options.first, options.second]
    are_episodic = ["backbone" in read_description(model_folder(folder)).get("settings", {}) for folder in folders]
    jobs = []
    for folder, is_episodic in zip(folders, are_episodic, strict=True):
        support = options.support if is_episodic or not any(are_episodic) else None
        jobs.append(
            open_job(Namespace(**usual_answer_options() | vars(options) | {"model": folder, "support": support}))
        )
    found = compare_models(jobs, model_names(folders), options.labelled)

    print("\n".join(found.sentences()), end="\n\n")
    rows = [[name, *(f"{count:,}" for count in tally)] for name, tally in found.by_class().items()]
    write_aligned(
        [["class", "images", *(f"right in {x}" for x in found.names), "fixed", "broken"], *rows], sys.stdout, "<>>>>>"
    )
    if output is None:
        log.info("For the pictures, add --out comparison.html.")
        return
    if output.path.suffix.lower() == ".html":
        _write_page(found, jobs[1].scans, output)
    else:
        changes = [
            [str(case.image), kind, *(" | ".join(sorted(x)) for x in (case.truth, *case.answers))]
            for kind, cases in found.changes().items()
            for case in cases
        ]
        with output.writing() as scratch:
            write_records(_HEADER, changes, scratch, output.path.suffix.lower())
    log.info(f"The comparison is in {output.path}.")


def _write_page(found: Comparison, scans: Scans, output: Output) -> None:
    thumbnails = Thumbnails(scans, ExampleFiles(), _SIDE)
    page = html_template("api", "comparison.html.jinja").render(
        found=found, picture=thumbnails.of_file, most=_MOST_PICTURES, name_of=lambda path: Path(path).name
    )
    output.write(page, closed_to(thumbnails.files, output.path))
