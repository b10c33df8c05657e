"""Temperature scaling (Guo et al., 2017)."""

import math

from scipy.optimize import minimize_scalar
from torch import Tensor
from torch.nn.functional import cross_entropy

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
