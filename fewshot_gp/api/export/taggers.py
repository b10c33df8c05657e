"""From a fitted model of several labels to a checked ONNX file."""

import logging
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call

from fewshot_gp._util.extras import require_extra
from fewshot_gp._util.progress import progress
from fewshot_gp.api.export import onnx_file
from fewshot_gp.api.export.command import images_for_the_check
from fewshot_gp.api.tagging.tagger import Tagger
from fewshot_gp.data.folders import ImageInput
from fewshot_gp.errors import FewShotError, brief
from fewshot_gp.images.reading import read_image

log = logging.getLogger(__name__)

OUTPUTS = ("probabilities", "variance", "abstain", "labels", "doubtful")


class _Graph(nn.Module):
    """The module that is exported, from each preprocessed input to the `OUTPUTS`."""

    def __init__(self, tagger: Tagger, encoders: nn.Module, quantised: dict[str, tuple[Tensor, Tensor]]) -> None:
        super().__init__()
        self.tagger = tagger
        self.encoders = encoders
        self.quantised = quantised
        self.variance_limit = tagger.predictor.variance_limit  # It cannot be worked out while tracing.

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        weights = {name: whole.float() * scale for name, (whole, scale) in self.quantised.items()}
        predictor = self.tagger.predictor
        logits, variance = predictor.logits(self.tagger.features(functional_call(self.encoders, weights, inputs)))
        given, doubtful, abstains = predictor.decide(logits, variance)
        return logits[0].sigmoid(), variance[0], abstains[0], given[0], doubtful[0]


def export_tagger(
    tagger: Tagger, out: Path, int8: bool = False, images: ImageInput | Iterable[ImageInput] | None = None
) -> onnx_file.Agreement:
    """Write a model of several labels as one ONNX file, and return how well the file agrees with it.

    In the result, `same_label` is about all of an image's labels, and `same_set` about its doubtful ones.

    Args:
        tagger: The model.
        out: The file.
        int8: Whether to keep the encoders' weights in 8 bits.
        images: Those to check the file on. By default the labelled ones, if they still lie where they did.
    """
    model = tagger.model
    onnx_file.as_output(out).check()
    if model.options.device.type != "cpu":
        raise FewShotError('Models are exported from the CPU. Load this one with device="cpu".')
    require_extra("onnx", "Exporting")
    from fewshot_gp.api.export.conversion import to_onnx  # These import the extra's libraries.
    from fewshot_gp.api.export.graph import Encoders, quantised

    items, source = images_for_the_check(model.saved.images, images)
    cases = [(item, answer) for item, answer in zip(items, tagger.stream(items), strict=True) if answer.error is None]
    if not cases:
        raise FewShotError("None of the images for the check can be read.")
    log.info("Exporting. This takes about a minute.")
    encoders = Encoders(list(model.networks.names), model.networks.load(), model.saved)
    graph = _Graph(tagger, encoders, quantised(encoders) if int8 else {})
    try:
        converted = to_onnx(graph, list(encoders.steps.values()), model.saved.encoding.frame == "whole", OUTPUTS)
    except torch.onnx.OnnxExporterError as error:
        raise FewShotError(f"This model cannot be exported: {brief(error.__cause__ or error)}") from error
    names = np.array(tagger.labels)
    with onnx_file.writing(converted, tagger.labels, out) as session:
        rows = []
        for item, answer in progress("Checking", "image", cases):
            pixels = np.asarray(read_image(item, scans=model.scans))
            probabilities, _, abstain, given, doubtful = session.run(None, {"image": pixels})
            difference = np.abs(probabilities - list(answer.probabilities.values())).max()
            same_labels = set(names[given]) == set(answer.labels)
            rows.append(
                (same_labels, abstain == answer.abstain, difference, set(names[doubtful]) == set(answer.doubtful))
            )
        found = onnx_file.Agreement(len(rows), *np.mean(rows, 0).tolist())
        onnx_file.require_close(found)
    log.info(f"Wrote {out}, of {out.stat().st_size / 1e6:,.0f} MB. On {found.images:,} {source} it gives {found}.")
    return found
