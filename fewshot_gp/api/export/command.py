"""From a fitted model to a checked ONNX file."""

import itertools
import logging
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from fewshot_gp._util.extras import require_extra
from fewshot_gp.api.export import onnx_file
from fewshot_gp.api.export.decisions import OUTPUTS
from fewshot_gp.api.image_model import ImageModel
from fewshot_gp.data.folders import ImageInput, as_items
from fewshot_gp.errors import FewShotError, brief
from fewshot_gp.images.reading import read_image
from fewshot_gp.models.ensemble.named import NamedClassesPredictor
from fewshot_gp.models.ensemble.predictor import ExactGPPredictor
from fewshot_gp.models.episodic import EpisodicPredictor
from fewshot_gp.records import ImageRecord

log = logging.getLogger(__name__)


def export(
    classifier: ImageModel,
    out: Path,
    int8: bool = False,
    images: ImageInput | Iterable[ImageInput] | None = None,
    coverage: float | None = None,
) -> onnx_file.Agreement:
    """Write a classifier as one ONNX file, and return how well the file agrees with it.

    Args:
        classifier: A fitted GP ensemble, or an episodic model with its support set.
        out: The file.
        int8: Whether to keep the frozen encoders' weights in 8 bits.
        images: Those to check the file on. By default the labelled ones, if they still lie where they did.
        coverage: The share of conformal sets that should hold the class. By default, the model's own.
    """
    onnx_file.as_output(out).check()
    model = classifier.saved.for_predicting()
    head = classifier.head
    if not isinstance(model.predictor, ExactGPPredictor | NamedClassesPredictor | EpisodicPredictor):
        raise FewShotError(f"A model of {model.method} cannot be exported. The GP ensemble and episodic models can.")
    require_extra("onnx", "Exporting")
    from fewshot_gp.api.export.conversion import to_onnx  # These import the extra's libraries.
    from fewshot_gp.api.export.graph import Encoders, Graph

    if classifier.options.device.type != "cpu":
        raise FewShotError('Models are exported from the CPU. Load this one with device="cpu".')
    if int8 and not model.encoders:
        raise FewShotError("8-bit weights are for frozen encoders, and this model has none.")
    items, source = images_for_the_check(head.images, images)
    answers = list(classifier.stream(items, top=len(head.classes), coverage=coverage))
    scans = classifier.scans
    cases = [(partial(read_image, x, scans=scans), y) for x, y in zip(items, answers, strict=True) if y.error is None]
    if not cases:
        raise FewShotError("None of the images for the check can be read.")
    encoders = Encoders(list(classifier.used_networks.names), classifier.used_networks.load(), model)
    log.info("Exporting. This takes about a minute.")
    graph = Graph(model, head, encoders, model.policy.asked(coverage, None, None), int8)
    try:
        converted = to_onnx(graph, list(encoders.steps.values()), model.encoding.frame == "whole", OUTPUTS)
    except torch.onnx.OnnxExporterError as error:
        cause = brief(error.__cause__ or error)
        raise FewShotError(f"This model of {model.method} cannot be exported: {cause}") from error
    found = onnx_file.write(converted, head.classes, out, cases)
    log.info(f"Wrote {out}, of {out.stat().st_size / 1e6:,.0f} MB. On {found.images:,} {source} it gives {found}.")
    return found


def images_for_the_check(
    labelled: Sequence[ImageRecord], given: ImageInput | Iterable[ImageInput] | None
) -> tuple[Sequence[Any], str]:
    """Return the images to check a file on, and what to call them: those `given`, or else some `labelled` ones."""
    if given is not None:
        return list(itertools.islice(as_items(given), onnx_file.MOST_CHECKED)), "images"
    if files := [path for x in labelled if (path := Path(x.full_path or x.name)).is_file()]:
        return files[:: 1 + len(files) // onnx_file.MOST_CHECKED], "labelled images"
    log.warning("The labelled images are not where they were, so the check has no real image. Give it --images.")
    return onnx_file.made_up_images(), "made-up images"
