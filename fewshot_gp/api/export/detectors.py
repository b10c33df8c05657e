"""From a fitted detector of defects to a checked ONNX file."""

import copy
import itertools
import logging
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.func import functional_call
from typing_extensions import override

from fewshot_gp._util.extras import require_extra
from fewshot_gp._util.progress import progress
from fewshot_gp.api.export import onnx_file
from fewshot_gp.api.inspection.inspector import Inspector
from fewshot_gp.data.folders import ImageInput, as_items
from fewshot_gp.encoders.patches import PatchReader, Tokens
from fewshot_gp.errors import FewShotError, brief
from fewshot_gp.images.jogs import jogged
from fewshot_gp.images.reading import read_image
from fewshot_gp.models.anomaly.gp_detector import GPDetector
from fewshot_gp.models.anomaly.patch_gp import PatchGP

log = logging.getLogger(__name__)

OUTPUTS = ("score", "p_value", "anomalous", "heat_map")
_MOST_CHECKED = 32
_LEARNT_CHECKED = 8
_DIFFERENCE = 0.05  # From this relative difference in the scores on, there is a warning.
_BROKEN = 0.25  # From this one on, the file is not kept.


class DetectorAgreement(NamedTuple):
    """How closely the ONNX file's answers agree with the detector's.

    Attributes:
        images: The number of images that were compared.
        same_flag: The share of them that both flag, or both pass.
        difference: The mean difference between the two scores, relative to the larger of the score and the threshold.
    """

    images: int
    same_flag: float
    difference: float

    def __str__(self) -> str:
        return f"the same flag for {self.same_flag:.1%}, and its scores differ by {self.difference:.1%} on average"


class _WithInverse(PatchGP):
    """A `PatchGP` that multiplies by its factor's inverse, since ONNX has no triangular solve."""

    inverse: Tensor

    @classmethod
    def of(cls, gp: PatchGP) -> "_WithInverse":
        found = cls(gp.inducing, gp.defects, gp.lifts)
        vars(found)["inverse"] = gp.factor.double().inverse().mT.float().contiguous()
        return found

    @override
    def whiten(self, cross: Tensor) -> Tensor:
        return cross @ self.inverse


class _Reading(nn.Module):
    def __init__(self, reader: PatchReader) -> None:
        super().__init__()
        self.reader = reader
        self.network = reader.encoder.network

    def forward(self, *inputs: Tensor) -> list[Tokens]:
        return self.reader.read(inputs)


class _Graph(nn.Module):
    """The module that is exported, from the resized image of each look to the `OUTPUTS`."""

    def __init__(self, detector: GPDetector, reading: _Reading, quantised: dict[str, tuple[Tensor, Tensor]]) -> None:
        super().__init__()
        self.reading = reading
        self.quantised = quantised
        self.detector = copy.copy(detector)
        self.detector.gps = [_WithInverse.of(gp) for gp in detector.gps]
        self.alarm = detector.alarm()
        self.threshold = self.alarm.threshold

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        weights = {name: whole.float() * scale for name, (whole, scale) in self.quantised.items()}
        scores, patch_scores = self.detector.score(functional_call(self.reading, weights, inputs))
        return scores[0], self.alarm.p_values(scores)[0], scores[0] > self.threshold, patch_scores[0]


def export_detector(
    model: Inspector, out: Path, int8: bool = False, images: ImageInput | Iterable[ImageInput] | None = None
) -> DetectorAgreement:
    """Write a detector as one ONNX file, and return how well the file agrees with it.

    Args:
        model: A fitted detector of the default method.
        out: The file.
        int8: Whether to keep the encoder's weights in 8 bits.
        images: Those to check the file on. By default, moved copies of some that it has learnt.
    """
    onnx_file.as_output(out).check()
    if not isinstance(model.detector, GPDetector):
        raise FewShotError(f"A model of {model.saved.method} cannot be exported. One of {GPDetector.method} can.")
    if model.options.device.type != "cpu":
        raise FewShotError('Models are exported from the CPU. Load this one with device="cpu".')
    require_extra("onnx", "Exporting")
    from fewshot_gp.api.export.conversion import to_onnx  # These import the extra's libraries.
    from fewshot_gp.api.export.graph import quantised
    from fewshot_gp.api.export.pixels import Preprocessing

    pictures = _pictures_for_the_check(model, images)
    log.info("Exporting. This takes about a minute.")
    reader = model.extractor.reader
    reading = _Reading(reader)
    graph = _Graph(model.detector, reading, quantised(reading) if int8 else {})
    steps = [Preprocessing(x.size, "bicubic", x.size, False, reader.black, reader.white) for x in reader.tilings]
    try:
        converted = to_onnx(graph, steps, False, OUTPUTS)
    except torch.onnx.OnnxExporterError as error:
        raise FewShotError(f"This detector cannot be exported: {brief(error.__cause__ or error)}") from error
    converted.metadata_props["threshold"] = repr(graph.threshold)
    with onnx_file.writing(converted, [], out) as session:
        found = _compare(session, model, pictures)
        if not found.difference < _BROKEN:
            raise FewShotError(f"The exported model's answers differ too much, so it was not kept: it gives {found}.")
    if found.difference >= _DIFFERENCE:
        log.warning("The exported model differs more than usual. Measure it on labelled images before you rely on it.")
    log.info(f"Wrote {out}, of {out.stat().st_size / 1e6:,.0f} MB. On {found.images:,} images it gives {found}.")
    return found


def _pictures_for_the_check(model: Inspector, images: Any) -> list[Image.Image]:
    if images is not None:
        pictures = [read_image(x, scans=model.scans) for x in itertools.islice(as_items(images), _MOST_CHECKED)]
        if not pictures:
            raise FewShotError("There is no image among those for the check.")
        return pictures
    files = list(filter(None, map(model.example_files.find, model.saved.images[-_LEARNT_CHECKED:])))
    if not files:
        log.warning("The learnt images are not where they were, so the check has no real image. Give it --images.")
        return onnx_file.made_up_images()
    # The learnt images themselves score about 0, which would show little.
    return [moved for file in files for moved in jogged(read_image(file, scans=model.scans))]


def _compare(session: Any, model: Inspector, pictures: Sequence[Image.Image]) -> DetectorAgreement:
    rows = []
    for picture, answer in zip(progress("Checking", "image", pictures), model.stream(pictures), strict=True):
        score, _, anomalous, _ = session.run(None, {"image": np.asarray(picture)})
        scale = max(answer.score or 0, answer.threshold or 0)
        rows.append((anomalous == answer.anomalous, abs(score - answer.score) / scale))
    return DetectorAgreement(len(rows), *np.mean(rows, 0).tolist())
