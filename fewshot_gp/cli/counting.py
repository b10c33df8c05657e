"""The count command, once its arguments are parsed."""

import csv
import logging
import os
import sys
from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path

from fewshot_gp._util import workbooks
from fewshot_gp._util.destinations import require_outside_models, require_writable
from fewshot_gp._util.files import atomic
from fewshot_gp._util.outputs import Output
from fewshot_gp._util.seeding import generator
from fewshot_gp._util.templates import html_template
from fewshot_gp._util.text import to_cell
from fewshot_gp.api.command_models import reading_options, ready_model, require_classifier
from fewshot_gp.api.counting import Counted, count_classes, read_sample, require_labels_used
from fewshot_gp.api.shares import Shares
from fewshot_gp.api.writing import checked_output, write_aligned, write_records
from fewshot_gp.data.folders import images_under
from fewshot_gp.errors import FewShotError, listing

log = logging.getLogger(__name__)

_USUAL_SAMPLE = 50
_HEADER = ("path", "class", "share", "low", "high", "images", "labelled")
_TITLE = "<title>Class shares</title>"


def count(options: Namespace) -> None:
    """Estimate the shares in each of `options.paths`, and print them or write them to `options.out`."""
    output = _check(options)
    require_classifier(options.model, "count")
    model = ready_model(options.model, options.encoders, options.support, **reading_options(options))
    labels = read_sample(options.labels, model.head.classes)
    counted = {path: count_classes(model, path, labels, not options.no_cache) for path in options.paths}
    shares = {path: found.shares for path, found in counted.items()}
    require_labels_used(labels, sum(found.labelled for found in shares.values()))
    sizes = dict.fromkeys(shares, options.sample or _USUAL_SAMPLE)
    if options.width is not None:
        needed = {path: found.labels_needed(options.width) for path, found in shares.items()}
        for path, more in needed.items():
            log.info(f"For intervals {options.width:g} wide, {path} needs about {more:,} more labels of random images.")
        sizes = sizes if options.sample else needed
    _write(shares, output)
    if options.draw is not None:
        _draw(counted, sizes, options.draw, options.seed)


def _check(options: Namespace) -> Output | None:
    """Refuse bad options before any image is encoded, and return the output, if it is a file."""
    if absent := [path for path in options.paths if not path.exists()]:
        raise FewShotError(f"There is no folder {listing(absent)}.")
    if files := [path for path in options.paths if not path.is_dir()]:
        raise FewShotError(f"Each PATH is a folder that is counted by itself, but {listing(files, 3)} is a file.")
    if empty := [path for path in options.paths if not any(images_under(path))]:
        raise FewShotError(f"There are no images in {listing(empty)}.")
    if options.width is not None and not 0 < options.width < 1:
        raise FewShotError(f"--width must be a fraction between 0 and 1, such as 0.1, but it is {options.width:g}.")
    if options.sample is not None and (options.draw is None or options.sample < 1):
        raise FewShotError("--sample is the number of images, at least 1, to write into the file that --draw names.")
    if options.draw is not None:
        if options.draw.exists() or options.draw.suffix.lower() != ".csv" or options.draw == options.out:
            raise FewShotError(f"--draw must be a new .csv file, unlike {options.draw}. It would hold your labels.")
        require_outside_models(options.draw, "--draw")
        require_writable(options.draw.absolute().parent, "--draw")
    if options.out is None:
        return None
    return checked_output(options.out, "count", _HEADER, _TITLE, options.labels or ())


def _write(shares: Mapping[Path, Shares], output: Output | None) -> None:
    rows: list[list[workbooks.Value]] = [
        [str(path), name, *map(float, figures), found.images, found.labelled]
        for path, found in shares.items()
        for name, *figures in zip(found.classes, found.shares, found.low, found.high, strict=True)
    ]
    if output is None:
        lines = [
            [str(path), str(name), f"{x:.1%}", f"{low:.1%} to {high:.1%}"] for path, name, x, low, high, *_ in rows
        ]
        write_aligned([["path", "class", "share", "90% interval"], *lines], sys.stdout, "<<>>")
        return
    if output.path.suffix.lower() == ".html":
        output.write(html_template("api", "shares.html.jinja").render(shares=shares))
    else:
        with output.writing() as scratch:
            write_records(_HEADER, rows, scratch, output.path.suffix.lower())
    log.info(f"The shares are in {output.path}.")


def _draw(counted: Mapping[Path, Counted], sizes: Mapping[Path, int], file: Path, seed: int) -> None:
    """Write a label file of random images that have no label. It shows no guess, which would sway the person."""
    drawn = []
    for number, (path, found) in enumerate(counted.items()):
        order = generator(seed, "sample", number).permutation(len(found.unlabelled))
        drawn += [found.unlabelled[row] for row in order[: sizes[path]]]
    if not drawn:
        log.info(f"No more labels are needed, so {file} was not written.")
        return
    with (
        atomic(file) as scratch,
        scratch.open("w", encoding="utf-8-sig", errors="surrogateescape", newline="") as stream,
    ):
        rows = ([to_cell(_as_seen_from(file, image)), ""] for image in dict.fromkeys(drawn))
        csv.writer(stream).writerows([["path", "label"], *rows])
    log.info(f"Fill in the labels of the {len(drawn):,} images in {file}, from the top. Then add --labels {file}.")


def _as_seen_from(file: Path, image: Path) -> str:
    """Return an image's path relative to a label file's folder if it lies under that, and otherwise in full."""
    folder, image = (Path(os.path.abspath(path)) for path in (file.parent, image))  # noqa: PTH100
    return str(image.relative_to(folder) if image.is_relative_to(folder) else image)
