"""Calibrating the default recipe's probabilities, and estimating its accuracy.

The posterior mean `f` gives the logits `z = (b + 0.05) log softplus(f / b)`, where `b` is the link's width. The
probabilities are `softmax(e^a z)`, averaged over the posterior of the log scale `a`. Its prior was learnt from many
small tasks, and the held-out rows update it. The scale that tuning found is not used, and each held-out row is scored
as if its own label had not been used in tuning.

In shapes, M counts held-out rows, C classes and G the values of `a` in `GRID`. `...` stands for a batch of tasks.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from fewshot_gp.calibration.decisions import HeldOut, Sample
from fewshot_gp.calibration.links import averaged, log_softplus_link
from fewshot_gp.gp.exact import condition
from fewshot_gp.models.ensemble import priors
from fewshot_gp.models.ensemble.model import Geometry, Hyperparameters, kernel
from fewshot_gp.models.ensemble.objective import WIDTH_OFFSET
from fewshot_gp.records import Examples, Features

GRID = torch.linspace(0, 7.5, 51, dtype=torch.float64)
_USUAL_SCALE = 3.5
# How many rows the prior on the accuracy counts as, with and without held-out rows. Most tasks are easy, so a stronger
# prior would overrate the hard ones.
_PRIOR_ROWS = 2.0
_PRIOR_ROWS_ALONE = 2.5
_STEP = 0.05  # For finite differences.
_CLASS_FOLDS = 4
_MOST_CLASSES_LEFT_OUT_SINGLY = 12
_USUAL_SPREAD = 0.03
# With fewer images of a class, a fold's model is clearly weaker than the final one, for lack of a quarter of them.
_FEWEST_SHOTS_FOR_STRONG_FOLDS = 10

Width = TypeVar("Width", Tensor, float)


class Evidence(NamedTuple):
    """The results of tuning that calibration needs.

    Attributes:
        hyper: The tuned hyperparameters.
        width: The link's width `b`.
        summary: The task's summaries, from `priors.summarise`.
        variances: The posterior variances of the held-out rows, [M], or None.
        rows: The held-out rows' logits `z` [M, C], labels [M] and weights [M]. None if no row could be held out.
    """

    hyper: Hyperparameters
    width: float
    summary: dict[str, float]
    variances: Tensor | None
    rows: tuple[Tensor, Tensor, Tensor] | None = None


def logits(scores: Tensor, width: Width) -> Tensor:
    """Turn posterior means into the logits `z`, whose scale hardly depends on the link's width.

    Args:
        scores: The posterior means, [M, C].
        width: The link's width `b`.

    Returns:
        The logits, normalised to be log probabilities, float64 [M, C].
    """
    return log_softplus_link(scores.double(), power_at(0.0, width), width)


def power_at(a: float, width: Width) -> Width:
    """Return the power of the softplus link that gives the probabilities `softmax(e^a z)`.

    Args:
        a: The logarithm of the logits' scale.
        width: The link's width `b`.
    """
    return math.exp(a) * (width + WIDTH_OFFSET)


def as_if_left_out(
    at: Callable[[Tensor], Tensor], point: Tensor, scale: float, labels: Tensor, weights: Tensor
) -> Tensor:
    """Estimate the logits that each held-out row would have if its own label had not been used in tuning.

    This is one Newton step in a Laplace approximation. With the rows' gradients `g_i` and the Gauss-Newton Hessian
    `H = I + Σ H_i`, leaving row `i` out moves the tuned point by `(H − H_i)⁻¹ g_i`.

    Args:
        at: A function from a point [P] to the held-out rows' logits `z` [M, C].
        point: The P tuned parameters, whose prior is a unit Gaussian, [P].
        scale: The tuned scale of the logits: tuning fitted `softmax(scale · z)`.
        labels: The rows' classes, [M].
        weights: The rows' weights in the tuning loss, [M].

    Returns:
        The corrected logits, [M, C].
    """
    z = at(point)
    steps = torch.eye(len(point)).to(point)
    jacobian = torch.stack([(at(point + _STEP * step) - z) / _STEP for step in steps], -1)
    slopes = scale * torch.cat([jacobian, z[..., None]], -1)  # The scale was tuned too, but is not kept.
    probabilities = (scale * z).softmax(-1)
    slopes = slopes - (probabilities[..., None] * slopes).sum(1, keepdim=True)
    gradients = weights[:, None] * ((probabilities - one_hot(labels, z.shape[1]))[..., None] * slopes).sum(1)
    row_hessians = weights[:, None, None] * (slopes.mT @ (probabilities[..., None] * slopes))
    moves = torch.linalg.solve(torch.eye(len(point) + 1).to(z) + row_hessians.sum(0) - row_hessians, gradients)
    return z + (jacobian @ moves[:, :-1, None])[..., 0]


Linear = Callable[[str], Tensor]
"""A function from a learnt prior's name to its value for one task, or for a batch of tasks, [...]."""


def log_likelihoods(evidence: Evidence) -> Tensor:
    """Return the weighted log likelihood of the held-out labels in `evidence` at each log scale in `GRID`, [G]."""
    if evidence.rows is None:
        return torch.zeros_like(GRID)
    z, labels, weights = evidence.rows
    true_logits = z.gather(1, labels[:, None])[:, 0]
    return torch.stack(
        [weights @ (scale * true_logits - (scale * z).logsumexp(1)) for scale in GRID.exp().tolist()]
    ).cpu()


def marginal_cross_entropy(evidence: Evidence) -> float:
    """Return the held-out labels' negative log likelihood for each row, with the log scale integrated out.

    The prior is a broad Gaussian. The best scale would give 0 to every model that makes no mistake, however narrowly.

    Args:
        evidence: The results of tuning, with held-out rows.
    """
    assert evidence.rows is not None
    log_prior = (-(GRID - _USUAL_SCALE).square() / 2).log_softmax(0)
    return -float((log_likelihoods(evidence) + log_prior).logsumexp(0)) / float(evidence.rows[2].sum())


def scale_posterior(linear: Linear, likelihoods: Tensor) -> tuple[Tensor, Tensor]:
    """Compute the posterior of the log scale `a` on the grid.

    The log likelihoods are halved, since the held-out rows share their few training examples, and a fold's model is not
    the final one.

    Args:
        linear: Gives the learnt prior's values by name.
        likelihoods: The result of `log_likelihoods`, [..., G].

    Returns:
        The posterior's mean and standard deviation, each [...].
    """
    prior_mean = _USUAL_SCALE + linear("scale")[..., None]
    prior_spread = linear("scale_spread").exp()[..., None] / 2
    weights = (likelihoods / 2 - ((GRID - prior_mean) / prior_spread).square() / 2).softmax(-1)
    mean = weights @ GRID
    variance_on_grid = (weights * (GRID - mean[..., None]).square()).sum(-1)
    variance_within_cell = (GRID[1] - GRID[0]).square() / 12
    return mean, (variance_on_grid + variance_within_cell).sqrt()


def held_out_errors(evidence: Evidence) -> Tensor:
    """Summarise the mistakes on the held-out rows.

    Args:
        evidence: The results of tuning.

    Returns:
        Three numbers, [3]: the class-balanced error rate, the effective number of independent rows, and the error rate
        of random guessing. Without held-out rows they are 0, 0 and 1.
    """
    if evidence.rows is None:
        return torch.tensor([0, 0, 1], dtype=torch.float64)
    z, labels, weights = evidence.rows
    total = weights.sum()
    rate = weights @ (z.argmax(1) != labels).double() / total
    effective_rows = total.clamp_max(total**2 / (weights @ weights))
    guessing = z.new_tensor(1 - 1 / z.shape[1])
    return torch.stack([rate, effective_rows, guessing]).cpu()


def with_errors(evidence: Evidence) -> dict[str, float]:
    """Return the task's summaries from `evidence`, with one more that measures the held-out rows' mistakes.

    The new summary, `missed`, is the square of the smoothed ratio of their error rate to that of random guessing.
    """
    rate, rows, guessing = held_out_errors(evidence).tolist()
    return evidence.summary | {"missed": min(1, (rate / guessing * rows + 1) / (rows + 3)) ** 2}


def accuracy_posterior(linear: Linear, errors: Tensor) -> tuple[Tensor, Tensor]:
    """Compute a Beta distribution on the final model's class-balanced accuracy.

    The final model has more training rows than a fold's, so it errs less, unless both only guess. The size of that gain
    is known only roughly, which limits how many rows the held-out ones can count as.

    Args:
        linear: Gives the learnt priors' values by name.
        errors: The result of `held_out_errors`, [..., 3].

    Returns:
        The distribution's two parameters, for right and for wrong answers, each [...].
    """
    rate, rows, guessing = errors.unbind(-1)
    skill = (1 - rate / guessing).clamp_min(0)
    rate = (rate * (1 - skill * (linear("fewer_errors") - 1).sigmoid())).minimum(guessing)
    rows = rows / (1 + rows * linear("mismatch").exp() / 500)
    mean = linear("accuracy").sigmoid()
    strength = torch.where(rows > 0, _PRIOR_ROWS, _PRIOR_ROWS_ALONE)
    return strength * mean + rows * (1 - rate), strength * (1 - mean) + rows * rate


def calibrate(evidence: Evidence) -> tuple[dict[str, float], HeldOut]:
    """Calibrate a tuned model.

    Args:
        evidence: The results of tuning.

    Returns:
        The softplus link's `power`, `width` and `spread` by name, and the held-out results that give the thresholds
        for abstaining and for conformal sets.
    """
    summary = with_errors(evidence)

    def linear(name: str) -> Tensor:
        key = name if evidence.rows is not None else f"{name}_at_one_shot"
        return torch.tensor(priors.linear(key, summary), dtype=torch.float64)

    mean, spread = map(float, scale_posterior(linear, log_likelihoods(evidence)))
    right, wrong = map(float, accuracy_posterior(linear, held_out_errors(evidence)))
    if evidence.rows is None:
        held_out = HeldOut()
        if evidence.variances is not None:
            held_out = HeldOut(variance=Sample.of(evidence.variances))
    else:
        z, labels, weights = evidence.rows
        probabilities = averaged(math.exp(mean) * z, spread)
        held_out = HeldOut.of(probabilities, labels, evidence.variances, weights)
        held_out = held_out.with_predictions(probabilities, labels, weights)
        held_out = held_out._replace(is_pessimistic=1 / summary["few"] < _FEWEST_SHOTS_FOR_STRONG_FOLDS)
    link = {"power": float(power_at(mean, evidence.width)), "width": evidence.width, "spread": spread}
    return link, held_out._replace(accuracy=(right, wrong))


def without_labels(train: Examples, hyper: Hyperparameters, width: float, summary: dict[str, float]) -> Evidence:
    """Gather evidence for a task in which no row can be held out, by holding out whole classes instead.

    The scores of those classes' rows give two more summaries. `spread` is the logarithm of their standard deviation,
    which shows how much scores vary by chance. `peak` is the logarithm of a row's best score, which is high if the
    classes resemble one another.

    Args:
        train: The training rows.
        hyper: The hyperparameters.
        width: The link's width `b`.
        summary: The task's summaries, from `priors.summarise`.

    Returns:
        Evidence with the extended summaries and those rows' variances.
    """
    folds = list(_unseen_classes(train, hyper))
    if not folds:
        return Evidence(hyper, width, summary | {"spread": 0.0, "peak": 0.0}, None)
    statistics = torch.cat([torch.stack([scores.std(-1), scores.amax(-1)], 1) for scores, _ in folds])
    spread, peak = (statistics.mean(0).clamp_min(1e-3) / _USUAL_SPREAD).log().tolist()
    variances = torch.cat([variance for _, variance in folds])
    return Evidence(hyper, width, summary | {"spread": spread, "peak": peak}, variances)


def _unseen_classes(train: Examples, hyper: Hyperparameters) -> Iterator[tuple[Tensor, Tensor]]:
    """Hold out each fold of classes in turn, and yield its rows' scores for the other classes, and their variances.

    The zero-shot scores are not used.
    """
    rows = train._replace(features=Features(train.features.encoded))
    folds = train.classes if train.classes <= _MOST_CLASSES_LEFT_OUT_SINGLY else _CLASS_FOLDS
    for fold in range(folds if train.classes > 2 else 0):
        held_out = train.labels % folds == fold
        classes, labels = train.labels[~held_out].unique(return_inverse=True)
        geometry = Geometry(rows.select(~held_out)._replace(labels=labels, classes=len(classes)))
        kept = geometry.rows
        new = geometry.whiten(rows.features.select(held_out))
        residuals = geometry.targets - geometry.mean_terms(kept, None)(hyper)
        posterior = condition(kernel(kept, kept, hyper), residuals, hyper.noise)
        cross = kernel(new, kept, hyper)
        mean = geometry.mean_terms(new, None)(hyper) + posterior.mean(cross)
        yield mean, posterior.variance(cross, hyper.prior_variance())
