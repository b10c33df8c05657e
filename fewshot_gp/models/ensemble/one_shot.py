"""Hyper-parameters for one example a class, where no row can be held out."""

from collections.abc import Iterator

import torch
from scipy.optimize import minimize_scalar
from torch import Tensor
from torch.nn.functional import cross_entropy

from fewshot_gp.gp.exact import condition
from fewshot_gp.models.ensemble.model import (
    Geometry,
    Hyperparameters,
    kernel,
    normalised_prior,
    prior_norm,
    structure_weights,
)
from fewshot_gp.records import Examples, Features

_SMALLEST_SPREAD = 1e-3
_SMALLEST_WEIGHT = 1e-3
_CLASS_FOLDS = 4
_MOST_CLASSES_LEFT_OUT_SINGLY = 12
_POWER = 10.0
# Typical values, which stand in where two classes leave nothing to measure.
_USUAL_SPREAD, _USUAL_GAP = 0.055, 0.04
# The slope of log softplus at 0, which makes the link a softmax of temperature width / (power · slope) there.
_SLOPE = 0.72


def one_shot_rule(train: Examples, start: Hyperparameters) -> tuple[Hyperparameters, dict[str, float]]:
    """The hyper-parameters, and the `power` and `width` of the softplus link.

    Whole classes can still be held out. Their rows show how widely chance spreads the scores, and
    that gives the link's temperature `T` near 0. With a prior, `ε` is its smoothed error rate on the training
    rows over that of guessing, and `s` its best inverse temperature there. Then `T` is divided by `ε`, `γ = sT`,
    and `σ²` grows by `γ²`: the better the prior, the less the examples count. The power is divided by `ε²`, which
    turns the link into the softmax that `s` was fitted for. Last, `γ` shrinks by `1 − ε³`, with `ε` taken one
    standard error higher: a prior that may be no better than guessing repeats the examples' errors and adds its own.
    """
    hyper = start._replace(
        weights=structure_weights(train.features, _SMALLEST_WEIGHT), prior_scale=start.prior_scale * 0
    )
    width = _width(_held_out_spread(train, hyper), train.classes)
    prior = normalised_prior(train.features.prior, prior_norm(train.features.prior))
    if prior is None:
        return hyper, {"power": _POWER, "width": width}

    errors = int((prior.argmax(-1) != train.labels).sum())
    relative_error = _relative_error(errors, train)
    doubt = _relative_error(errors + (errors * (1 - errors / len(train.labels))) ** 0.5, train)
    temperature, power = width / (_POWER * _SLOPE) / relative_error, _POWER / relative_error**2
    scale = (1 - doubt**3) * _inverse_temperature(prior, train.labels) * temperature
    hyper = hyper._replace(prior_scale=hyper.noise.new_tensor(scale), noise=hyper.noise + scale**2)
    return hyper, {"power": power, "width": temperature * power * _SLOPE}


def wrong_class_gap(scores: Tensor, labels: Tensor) -> float:
    """The mean gap between the two best wrong classes of held-out scores [M, C]."""
    if scores.shape[1] == 2:
        return _USUAL_GAP
    best = scores.scatter(1, labels[:, None], -torch.inf).topk(2).values
    return max(float((best[:, 0] - best[:, 1]).mean()), _SMALLEST_SPREAD)


def _relative_error(errors: float, train: Examples) -> float:
    return min(1, (errors + 1) / (len(train.labels) + 2) / (1 - 1 / train.classes))


def _width(spread: float, classes: int) -> float:
    """An empirical law, fitted on 1-shot tasks of 10 to 102 classes from eight data sets."""
    return 0.243 * (spread / _USUAL_SPREAD) ** 0.27 * (min(max(classes, 10), 100) / 30) ** -0.19


def _held_out_spread(train: Examples, hyper: Hyperparameters) -> float:
    """The mean standard deviation of the scores of a row whose class the model has never seen."""
    spreads = [scores.std(-1) for scores, _ in _unseen_classes(train, hyper)]
    return max(float(torch.cat(spreads).mean()), _SMALLEST_SPREAD) if spreads else _USUAL_SPREAD


def unseen_variances(train: Examples, hyper: Hyperparameters) -> Tensor | None:
    """Each row's variance under a model that has never seen its class, [N]. Two classes leave no such model."""
    variances = [variance for _, variance in _unseen_classes(train, hyper)]
    return torch.cat(variances) if variances else None


def _unseen_classes(train: Examples, hyper: Hyperparameters) -> Iterator[tuple[Tensor, Tensor]]:
    """For each fold of whole classes, its M rows' scores over the other classes and their variances [M]."""
    if train.classes == 2:
        return
    rows = Features(train.features.encoded)
    folds = train.classes if train.classes <= _MOST_CLASSES_LEFT_OUT_SINGLY else _CLASS_FOLDS
    for fold in range(folds):
        out = train.labels % folds == fold
        labels = torch.arange(int((~out).sum()), device=out.device)
        geometry = Geometry(Examples(rows.select(~out), labels, len(labels)))
        kept, new = geometry.rows, geometry.whiten(rows.select(out))
        residuals = geometry.targets - geometry.mean_terms(kept, None)(hyper)
        posterior = condition(kernel(kept, kept, hyper), residuals, hyper.noise)
        cross = kernel(new, kept, hyper)
        mean = geometry.mean_terms(new, None)(hyper) + posterior.mean(cross)
        yield mean, posterior.variance(cross, hyper.prior_variance())


def _inverse_temperature(prior: Tensor, labels: Tensor) -> float:
    """The `s ≥ 0` that minimises the summed cross-entropy of `sP`, plus `s² / (50 C)`."""
    classes = prior.shape[1]

    def loss(scale: float) -> float:
        return float(cross_entropy(scale * prior.double(), labels, reduction="sum")) + scale**2 / (50 * classes)

    # Beyond this bound the penalty alone exceeds the loss at s = 0.
    bound = (50 * classes * loss(0)) ** 0.5
    return float(minimize_scalar(loss, bounds=(0, bound), method="bounded").x)
