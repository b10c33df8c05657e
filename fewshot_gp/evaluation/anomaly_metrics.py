"""Measuring a detector of defects on labelled images, and on masks of their defects."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torchmetrics.functional.classification import binary_auroc, binary_average_precision, binary_stat_scores

from fewshot_gp.api.inspection.answers import Inspection
from fewshot_gp.images.reading import read_image

_MASK_SIDE = 256
_MOST_PIXELS = 10**7  # With many test images, the masks are compared at a smaller side.


class Tested(NamedTuple):
    """One test image.

    Attributes:
        answer: What the detector says of it.
        is_bad: Whether it has a defect.
        mask: The file of its defect's mask, or None.
    """

    answer: Inspection
    is_bad: bool
    mask: Path | None


def measure_detector(tested: Sequence[Tested]) -> dict[str, float]:
    """Return the figures that the `tested` images allow.

    `false_alarms` is the share of good images that are flagged, and `catches` that of the defective ones. `auroc` and
    `average_precision` need both kinds, and `pixel_auroc` needs masks.
    """
    is_bad = torch.tensor([x.is_bad for x in tested]).long()
    flagged = torch.tensor([x.answer.anomalous for x in tested]).long()
    caught, false_alarms, passed, missed, _ = binary_stat_scores(flagged, is_bad).tolist()
    figures = {"good_images": false_alarms + passed, "bad_images": caught + missed}
    if figures["good_images"]:
        figures["false_alarms"] = false_alarms / figures["good_images"]
    if figures["bad_images"]:
        figures["catches"] = caught / figures["bad_images"]
    if figures["good_images"] and figures["bad_images"]:
        scores = _below_one(torch.tensor([x.answer.score for x in tested]))
        figures["auroc"] = float(binary_auroc(scores, is_bad))
        figures["average_precision"] = float(binary_average_precision(scores, is_bad))
    return figures | _pixel_auroc([x for x in tested if x.mask is not None or not x.is_bad])


def _below_one(scores: torch.Tensor) -> torch.Tensor:
    """Scale scores to at most 1. torchmetrics takes any others for logits, and its sigmoid would cause ties."""
    return scores / scores.max().clamp_min(1)


def _pixel_auroc(tested: Sequence[Tested]) -> dict[str, float]:
    if not any(x.mask for x in tested):
        return {}
    side = min(_MASK_SIDE, math.isqrt(_MOST_PIXELS // len(tested)))
    is_defect = torch.tensor(np.stack([_read_mask(x.mask, side) for x in tested]))
    if not is_defect.any():
        return {}
    heat = torch.tensor(np.stack([x.answer.heat_map_at((side, side)) for x in tested]))
    return {"pixel_auroc": float(binary_auroc(_below_one(heat).flatten(), is_defect.flatten().byte()))}


def _read_mask(file: Path | None, side: int) -> np.ndarray:
    """Return a mask at that side as truth values. Any colour but black is a defect, and a missing mask has none."""
    if file is None:
        return np.zeros((side, side), bool)
    return np.asarray(read_image(file).resize((side, side), Image.Resampling.NEAREST)).max(-1) > 0
