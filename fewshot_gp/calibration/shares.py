"""Estimating each class's share of a set of images, with an interval that includes the model's own error.

1. EM (Saerens et al., 2002) turns probabilities for equally common classes into probabilities `q` for these images. Its
   shares are drawn towards equal ones, the more the less reliable the model is.
2. The true probabilities are taken to be `softmax(a log q + b)`, where `a` and each class's bias `b` are unknown. Their
   prior is the wider the fewer images were held out, and has a heavy tail for a model that has broken down. Labels of a
   random sample of the images update it, in a Laplace approximation.
3. Draws of `a`, `b` and the images' classes give the interval.

In shapes, M counts the images, C the classes and S the draws.
"""

import math
from typing import NamedTuple, Self

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax

from fewshot_gp.calibration.intervals import LEVEL

UNKNOWN = -1
"""The label of an image that has none."""

_UNTESTED = (1.2, 0.8)  # The Beta distribution on the accuracy of a model without held-out images.
_EM_STEPS = 50
_SHRINKAGE = 1.5
_DRAWS = 600
_MOST_CELLS = 20_000  # The most rows times classes that each draw is worked out on.
# The share of the model's expected errors that may fall on any image, however confident the model is of it.
_BLIND_ERRORS = 0.05
_BIAS_SPREAD = 1.6
_BIAS_FLOOR = 0.3
_SCALE_SPREAD = 0.25
# The prior's two components: their chances, and the factors on their standard deviations.
_COMPONENTS = ((0.95, 1.0), (0.05, 5.0))


class Reliability(NamedTuple):
    """What the held-out images say of a model.

    Attributes:
        error: The share of new images that it is expected to get wrong.
        rows: The number of independent held-out images that this rests on, with the prior's own.
    """

    error: float
    rows: float

    @classmethod
    def of(cls, accuracy: tuple[float, float] | None, labelled: float) -> Self:
        """Return that of a model with a Beta distribution on its `accuracy`, or none, and so many `labelled` images."""
        right, wrong = accuracy or _UNTESTED
        return cls(wrong / (right + wrong), min(right + wrong, sum(_UNTESTED) + labelled))


class Estimate(NamedTuple):
    """Each class's estimated share, and the two ends of its 90% interval, each [C]."""

    shares: np.ndarray
    low: np.ndarray
    high: np.ndarray


def estimate(probabilities: np.ndarray, reliability: Reliability, labels: np.ndarray | None = None) -> Estimate:
    """Estimate the classes' shares among some images.

    Args:
        probabilities: The model's probabilities, for equally common classes, [M, C].
        reliability: What the held-out images say of the model.
        labels: The classes of a random sample of the images, and `UNKNOWN` for the others, [M].
    """
    images, classes = probabilities.shape
    labels = np.full(images, UNKNOWN) if labels is None else labels
    is_known = labels != UNKNOWN
    counted = np.bincount(labels[is_known], minlength=classes)
    if is_known.all():
        return Estimate(counted / images, counted / images, counted / images)
    logs = np.log(_for_these_images(probabilities, reliability))
    random = np.random.default_rng(0)
    points = _posterior_draws(logs[is_known], labels[is_known], reliability, random)
    expected, drawn = _counts(logs[~is_known], points, random)
    low, high = np.quantile(counted + drawn, [(1 - LEVEL) / 2, (1 + LEVEL) / 2], axis=0)
    middle = counted + np.median(expected, 0)
    shares = middle / middle.sum()
    return Estimate(shares, np.minimum(np.floor(low) / images, shares), np.maximum(np.ceil(high) / images, shares))


def labels_needed(probabilities: np.ndarray, reliability: Reliability, labels: np.ndarray, width: float) -> int:
    """Estimate how many more random labels would bring every class's interval down to a width.

    The labels are simulated from the model's own probabilities, so it takes more if those are too confident.

    Args:
        probabilities: The model's probabilities, for equally common classes, [M, C].
        reliability: What the held-out images say of the model.
        labels: The classes that are known so far, and `UNKNOWN` for the other images, [M].
        width: The wanted width of the widest interval.
    """
    random = np.random.default_rng(0)
    chances = _for_these_images(probabilities, reliability)
    unknown = np.flatnonzero(labels == UNKNOWN)
    worlds = [
        (random.permutation(unknown), (np.log(chances) + random.gumbel(size=chances.shape)).argmax(1)) for _ in range(3)
    ]

    def widest(count: int) -> float:
        widths = []
        for order, truth in worlds:
            more = labels.copy()
            more[order[:count]] = truth[order[:count]]
            _, low, high = estimate(probabilities, reliability, more)
            widths.append((high - low).max())
        return float(np.mean(widths))

    count = 0
    while count < len(unknown) and widest(count) > width:
        count = max(10, round(1.4 * count / 5) * 5)
    return min(count, len(unknown))


def _for_these_images(probabilities: np.ndarray, reliability: Reliability) -> np.ndarray:
    """Return the probabilities `q` [M, C] at the shares that EM finds."""
    images, classes = probabilities.shape
    probabilities = probabilities.clip(1e-12)
    # The model's error does not average out over more images, so the pull towards equal shares grows with them.
    pull = 0.5 + _SHRINKAGE * images / classes * reliability.error / math.sqrt(reliability.rows)
    counts = np.ones(classes)
    for _ in range(_EM_STEPS):
        counts = pull + counts * (probabilities.T @ (1 / (probabilities @ counts)))
    blind = _BLIND_ERRORS * reliability.error
    weighted = probabilities * counts
    return (1 - blind) * weighted / weighted.sum(1, keepdims=True) + blind * counts / counts.sum()


def _posterior_draws(
    logs: np.ndarray, labels: np.ndarray, reliability: Reliability, random: np.random.Generator
) -> np.ndarray:
    """Draw `(a, b)` [S, 1 + C], given the log probabilities `logs` [n, C] and the `labels` [n] of a random sample."""
    classes = logs.shape[1]
    bias_spread = _BIAS_FLOOR + _BIAS_SPREAD * math.sqrt(classes / reliability.rows)
    usual = np.array([_SCALE_SPREAD, *[bias_spread] * classes])
    fits = [_laplace(logs, labels, factor * usual) for _, factor in _COMPONENTS]
    weights = softmax([math.log(chance) + fit[2] for (chance, _), fit in zip(_COMPONENTS, fits, strict=True)])
    parts = []
    for (mode, precision, _), weight in zip(fits, weights, strict=True):
        noise = random.normal(size=(1 + classes, round(weight * _DRAWS / 2)))
        offsets = np.linalg.solve(np.linalg.cholesky(precision).T, noise).T
        parts += [mode + offsets, mode - offsets]
    return np.concatenate(parts)


def _laplace(logs: np.ndarray, labels: np.ndarray, spreads: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
    """Return the mode of `(a, b)` under a Gaussian prior with these `spreads`, its precision, and the log evidence."""
    centre = np.eye(len(spreads))[0]
    truth = np.eye(logs.shape[1])[labels]

    def loss(point: np.ndarray) -> tuple[float, np.ndarray]:
        log_chances = log_softmax(point[0] * logs + point[1:], 1) if len(logs) else logs
        errors = np.exp(log_chances) - truth
        standardised = (point - centre) / spreads
        gradient = np.array([(errors * logs).sum(), *errors.sum(0)]) + standardised / spreads
        return standardised @ standardised / 2 - (truth * log_chances).sum(), gradient

    best = minimize(loss, centre, jac=True, method="L-BFGS-B")
    chances = softmax(best.x[0] * logs + best.x[1:], 1) if len(logs) else logs
    centred = logs - (chances * logs).sum(1, keepdims=True)
    precision = np.diag(1 / spreads**2)
    precision[1:, 1:] += np.diag(chances.sum(0)) - chances.T @ chances
    precision[0, 1:] = precision[1:, 0] = (chances * centred).sum(0)
    precision[0, 0] += (chances * centred**2).sum()
    return best.x, precision, -best.fun - np.linalg.slogdet(precision)[1] / 2 - np.log(spreads).sum()


def _counts(logs: np.ndarray, points: np.ndarray, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return each class's expected and drawn number of images [S, C], for each of the draws `points` of `(a, b)`."""
    images, classes = logs.shape
    some = logs
    if images * classes > _MOST_CELLS:  # An even sample by class and confidence stands for all.
        order = np.lexsort((logs.max(1), logs.argmax(1)))
        some = logs[order[np.linspace(0, images - 1, max(100, _MOST_CELLS // classes)).astype(int)]]
    moments = []
    for point in points:
        chances = softmax(point[0] * some + point[1:], 1)
        moments.append([chances.mean(0), (chances * (1 - chances)).mean(0)])
    means, variances = np.clip(moments, 1e-12, 1 - 1e-12).transpose(1, 0, 2)
    if some is not logs:  # The sample may lack a rare class, so each class is corrected by all images at the centre.
        centre = points.mean(0)
        of_all, of_some = (softmax(centre[0] * rows + centre[1:], 1).mean(0) for rows in (logs, some))
        means = (means * of_all / of_some.clip(1e-12)).clip(1e-12, 1 - 1e-12)
    # A binomial share with the same mean and variance as the sum over the images, which stays between 0 and 1.
    trials = (images * means * (1 - means) / variances).clip(1, 1e9).round().astype(np.int64)
    return images * means, images * random.binomial(trials, means) / trials
