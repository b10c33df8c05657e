"""From an `ImageClassifier` to a checked ONNX file."""

import itertools
import logging
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path

from fewshot_gp._util.extras import require_extra
from fewshot_gp.api.classifier import ImageClassifier
from fewshot_gp.api.export import onnx_file
from fewshot_gp.api.export.graph import Encoders, Graph, require_exportable
from fewshot_gp.data.folders import Source, as_items
from fewshot_gp.encoders.images import read_image
from fewshot_gp.errors import FewShotError

log = logging.getLogger(__name__)


def export(
    classifier: ImageClassifier, out: Path, int8: bool = False, images: Source | Iterable[Source] | None = None
) -> onnx_file.Agreement:
    """Write it, and check it on `images`: by default on the labelled ones, if they still lie where they did."""
    onnx_file.as_output(out).check()
    model, head = classifier.parts()
    require_exportable(model)
    require_extra("onnx", "Exporting")
    if classifier.device.type != "cpu":
        raise FewShotError('Models are exported from the CPU. Load this one with device="cpu".')
    if int8 and not model.encoders:
        raise FewShotError("8-bit weights are for frozen encoders, and this model has none.")
    items: Sequence = [path for x in head.images if (path := Path(x.full_path or x.name)).is_file()]
    items, source = items[:: 1 + len(items) // onnx_file.MOST_CHECKED], "labelled images"
    if images is not None:
        items, source = list(itertools.islice(as_items(images), onnx_file.MOST_CHECKED)), "images"
    elif not items:
        log.warning("The labelled images are not where they were, so the check has no real image. Give it --images.")
        items, source = onnx_file.made_up_images(), "made-up images"
    answers, scans = classifier.predict(items, top=len(head.classes)), classifier.scans
    cases = [(partial(read_image, x, scans=scans), y) for x, y in zip(items, answers, strict=True) if y.error is None]
    if not cases:
        raise FewShotError("None of the images for the check can be read.")
    encoders = Encoders(classifier.encoders, classifier.image_towers(), model)
    log.info("Exporting. This takes about a minute.")
    found = onnx_file.write(Graph(model, head, encoders, int8), model.method, head.classes, out, cases)
    log.info(f"Wrote {out}, of {out.stat().st_size / 1e6:,.0f} MB. On {found.images:,} {source} it gives {found}.")
    return found
