"""From held-out evidence to each label's probability and threshold."""

import numpy as np
from scipy.optimize import brentq, minimize
from scipy.special import expit, logit

# The prior on the weights of the whole image, the name and the best places: their means and standard deviations.
_USUAL_WEIGHTS = np.array([8.0, 0.4, 0.0])
_WEIGHT_SPREADS = np.array([3.0, 0.3, 3.0])
_INTERCEPT_SPREAD = 1.5
_USUAL_F1 = 0.6
_POOLED_CELLS = 8  # A label's own F1 is mixed with that of all labels, which counts as so many cells.
_ROUNDS = 30


def sampling_weights(targets: np.ndarray) -> np.ndarray:
    """Return weights [N] that partly undo the collecting of a few images for each label, given the `targets` [N, C].

    An image that was collected in that way had a chance in proportion to `Σ_c y_c / f_c`, for its labels `y` and their
    frequencies `f` (Vardi, 1985). The weights are a power of the inverse. It is at most a half, and is the lower the
    fewer images the rarest label has, since that is how a fair sample looks.
    """
    present = targets == 1
    has_label = present.any(1)
    counts = present.sum(0)[present.any(0)]
    weights = np.ones(len(targets))
    if not has_label.any():
        return weights
    power = min(1, counts.min() * len(counts) / has_label.sum()) / 2
    for _ in range(_ROUNDS):
        inverse = (present[has_label] @ (1 / _frequencies(targets, weights))) ** -power
        weights[has_label] = inverse / inverse.mean()
    return weights


def testable(targets: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return which labels [C] are present in two of the `groups` [N] and absent in two, so that one can be held out."""
    return np.array([all(len(set(groups[column == x])) > 1 for x in (0, 1)) for column in targets.T])


def fit_logistic(
    evidence: np.ndarray, targets: np.ndarray, weights: np.ndarray, is_testable: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Fit the logistic regression that turns evidence into probabilities.

    Args:
        evidence: The three kinds of held-out evidence, centred for each label, [N, C, 3].
        targets: The targets, [N, C].
        weights: How much each row counts, [N].
        is_testable: The labels whose held-out evidence says how good the model is, [C].

    Returns:
        The weight of each kind of evidence, which no label has of its own and which is never negative, [3], and each
        label's intercept, [C].
    """
    frequencies = _frequencies(targets, weights)
    counted = weights[:, None] * (~np.isnan(targets) & is_testable)
    truth = np.nan_to_num(targets)
    centre = np.concatenate([_USUAL_WEIGHTS, logit(frequencies)])
    spreads = np.concatenate([_WEIGHT_SPREADS, np.full(len(frequencies), _INTERCEPT_SPREAD)])

    def loss(standardised: np.ndarray) -> tuple[float, np.ndarray]:
        point = centre + spreads * standardised
        logits = evidence @ point[:3] + point[3:]
        errors = counted * (expit(logits) - truth)
        gradient = np.concatenate([np.tensordot(errors, evidence, 2), errors.sum(0)])
        value = (counted * (np.logaddexp(0, logits) - truth * logits)).sum() + standardised @ standardised / 2
        return value, spreads * gradient + standardised

    bounds = [(low, None) for low in -_USUAL_WEIGHTS / _WEIGHT_SPREADS] + [(None, None)] * len(frequencies)
    best = minimize(loss, np.zeros_like(centre), jac=True, method="L-BFGS-B", bounds=bounds)
    factors, intercepts = np.split(centre + spreads * best.x, [3])
    for label in np.flatnonzero(~is_testable):
        intercepts[label] = _intercept_for(evidence[:, label] @ factors, weights, frequencies[label])
    return factors.clip(0), intercepts


def fit_thresholds(probabilities: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the threshold [C] that gives each label its best F1, which is half of that F1 (Lipton et al., 2014).

    Args:
        probabilities: The held-out probabilities, [N, C].
        targets: The targets, with NaN wherever those probabilities say nothing, [N, C].
        weights: How much each row counts, [N].
    """
    thresholds = np.full(targets.shape[1], _USUAL_F1 / 2)
    for _ in range(_ROUNDS):
        given = (probabilities >= thresholds) & ~np.isnan(targets)
        hits = 2 * weights @ (given & (targets == 1))
        cells = weights @ given + weights @ (targets == 1)
        pooled = (hits.sum() + _POOLED_CELLS * _USUAL_F1) / (cells.sum() + _POOLED_CELLS)
        thresholds = (hits + _POOLED_CELLS * pooled) / (cells + _POOLED_CELLS) / 2
    return thresholds


def _frequencies(targets: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return each label's weighted frequency [C]. One that is unknown everywhere gets that of the others."""
    known = weights @ ~np.isnan(targets)
    found = (weights @ (targets == 1) + 0.5) / (known + 1)
    return np.where(known > 0, found, np.median(found[known > 0]))


def _intercept_for(logits: np.ndarray, weights: np.ndarray, frequency: float) -> float:
    """Return the intercept at which the weighted mean probability is the `frequency`."""
    reach = np.abs(logits).max() + 30
    return brentq(lambda x: np.average(expit(logits + x), weights=weights) - frequency, -reach, reach)
