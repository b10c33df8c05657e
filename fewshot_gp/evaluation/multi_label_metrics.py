"""Measuring a model that gives an image several labels."""

from collections.abc import Sequence
from statistics import fmean

from torch import Tensor
from torchmetrics.functional.classification import (
    binary_average_precision,
    binary_calibration_error,
    binary_precision,
    binary_recall,
)

_BINS = 10


def measure_labels(
    labels: Sequence[str], probabilities: Tensor, thresholds: Tensor, targets: Tensor
) -> dict[str, dict[str, float]]:
    """Return each label's figures, from the images for which its target is known.

    Args:
        labels: The C names. One that is unknown for every image gets no figures.
        probabilities: The model's probabilities for M images, [M, C].
        thresholds: The probability from which each label is given, [C].
        targets: 1, 0 or NaN for each image and label, [M, C].

    Returns:
        For each label its `frequency`, `mean_probability` and `ece`. If any image has it, also its `average_precision`,
        `precision` and `recall`.
    """
    found = {}
    for label, chances, threshold, column in zip(labels, probabilities.mT, thresholds, targets.mT, strict=True):
        is_known = ~column.isnan()
        chances, truth = chances[is_known].cpu(), column[is_known].long().cpu()
        if not len(truth):
            continue
        found[label] = {
            "frequency": float(truth.float().mean()),
            "mean_probability": float(chances.mean()),
            "ece": float(binary_calibration_error(chances, truth, _BINS)),
        }
        if truth.any():
            given = (chances >= float(threshold)).long()
            found[label]["average_precision"] = float(binary_average_precision(chances, truth))
            found[label]["precision"] = float(binary_precision(given, truth))
            found[label]["recall"] = float(binary_recall(given, truth))
    return found


def summarise_labels(by_label: dict[str, dict[str, float]]) -> dict[str, float]:
    """Return the means over labels of what `measure_labels` gave, and each figure itself as `label/NAME/FIGURE`."""
    figures = {}
    for name in ("average_precision", "precision", "recall", "ece"):
        if values := [own[name] for own in by_label.values() if name in own]:
            figures[f"mean_{name}" if name == "average_precision" else name] = fmean(values)
    if by_label:
        figures["frequency_error"] = fmean(abs(own["mean_probability"] - own["frequency"]) for own in by_label.values())
    return figures | {f"label/{label}/{name}": x for label, own in by_label.items() for name, x in own.items()}
