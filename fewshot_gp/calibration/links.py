"""Link functions, from scores [..., C] to log probabilities in the same order, and fitting them on held-out rows."""

import math

import numpy as np
import torch
from scipy.optimize import minimize, minimize_scalar
from torch import Tensor
from torch.nn.functional import cross_entropy, nll_loss, softplus


def log_softplus_link(scores: Tensor, power: Tensor | float, width: Tensor | float) -> Tensor:
    """`p ∝ softplus(f / width) ^ power`.

    A regression's mean is close to a probability where it is positive, and close to a logit where it is
    negative. This link is a power law on the first side and a softmax on the second.
    """
    x = scores / width
    # softplus underflows far below zero, where its logarithm is x itself.
    log_softplus = torch.where(x > -20, softplus(x.clamp_min(-20)).log(), x)
    return (power * log_softplus).log_softmax(-1)


def averaged(logits: Tensor, spread: float) -> Tensor:
    """`E softmax(e^a · logits)` for `a ~ N(0, spread²)`, by Gauss-Hermite quadrature. These are not logarithms."""
    total = torch.zeros_like(logits)
    for node, weight in zip(*np.polynomial.hermite_e.hermegauss(5), strict=True):
        total += weight / math.sqrt(2 * math.pi) * (math.exp(spread * node) * logits).softmax(-1)
    return total


def log_softmax_link(scores: Tensor, temperature: Tensor | float) -> Tensor:
    """`p = softmax(f / temperature)`."""
    return (scores / temperature).log_softmax(-1)


_LOG_RANGE = 10.0


def fit_temperature(scores: Tensor, labels: Tensor) -> float:
    """The `T` that minimises the cross-entropy of `softmax(scores / T)` on held-out rows.

    Labels are smoothed by `1 / (M + 2)`, as by Laplace's rule: `M` right answers out of `M` do not
    justify certainty, and without it `T` would run to zero.

    Args:
        scores: [M, C], on any scale.
        labels: [M].
    """
    scores = scores.double() - scores.double().mean(-1, keepdim=True)
    scale = float(scores.square().mean().sqrt())
    if scale == 0:  # Equal scores are uniform at every temperature.
        return 1.0

    def loss(log_ratio: float) -> float:
        return float(
            cross_entropy(scores / (scale * math.exp(log_ratio)), labels, label_smoothing=1 / (len(labels) + 2))
        )

    return scale * math.exp(minimize_scalar(loss, bounds=(-_LOG_RANGE, _LOG_RANGE), method="bounded").x)


def fit_softplus_link(scores: Tensor, labels: Tensor) -> dict[str, float]:
    """The `power` and `width` that minimise the summed cross-entropy of held-out regression means [M, C].

    A unit Gaussian prior on their logarithms, around 5 and 0.05, keeps them sound when there are few rows.
    """
    scores = scores.detach().double()

    def loss(point: np.ndarray) -> tuple[float, np.ndarray]:
        with torch.enable_grad():
            t = scores.new_tensor(point).requires_grad_()
            log_probabilities = log_softplus_link(scores, 5 * t[0].exp(), 0.05 * t[1].exp())
            value = (nll_loss(log_probabilities, labels, reduction="sum") + t.square().sum() / 2) / len(labels)
            return float(value.detach()), torch.autograd.grad(value, t)[0].cpu().numpy()

    best = minimize(loss, np.zeros(2), jac=True, method="L-BFGS-B", bounds=[(-6, 6)] * 2).x
    return {"power": 5 * math.exp(best[0]), "width": 0.05 * math.exp(best[1])}
