"""Finding the labels of a pile that are likely wrong."""

from torch import Tensor

from fewshot_gp.calibration.folds import cross_validation_folds
from fewshot_gp.calibration.mislabelled import label_support, likely_mislabelled
from fewshot_gp.models.pile.alone import NO_ROLES, Roles, judge_alone
from fewshot_gp.models.pile.together import UNLABELLED
from fewshot_gp.records import Features

_FOLDS = 5


def doubted_labels(
    features: Features, labels: Tensor, classes: int, roles: Roles = NO_ROLES
) -> list[tuple[int, int, float]]:
    """Find the labels that are likely wrong, by testing each with a model that was fitted without it.

    The only label of a class is never doubted.

    Args:
        features: The pile's M rows.
        labels: Each row's class number, or `UNLABELLED`, [M].
        classes: The number of classes, including those without a label.
        roles: Which encoders are middle layers, and which read text.

    Returns:
        For each doubted label, its row, the likelier class and that class's probability. The worst comes first.
    """
    rows = (labels != UNLABELLED).nonzero()[:, 0]
    features = features.select(rows)
    labels = labels[rows]
    has_company = labels.bincount()[labels] > 1
    if classes < 2 or not has_company.any():
        return []
    probabilities = features.encoded[0].new_zeros(len(rows), classes).float()
    for mask in cross_validation_folds(labels, has_company, _FOLDS):
        known = labels.masked_fill(mask, UNLABELLED)
        probabilities[mask] = judge_alone(features, known, classes, roles)[mask]
    tested = has_company.nonzero()[:, 0]
    doubted = tested[likely_mislabelled(label_support(probabilities[tested], labels[tested]), classes)]
    confidence, guesses = probabilities[doubted].max(1)
    return list(zip(rows[doubted].tolist(), guesses.tolist(), confidence.tolist(), strict=True))
