"""What counts of right and wrong answers say about an accuracy."""

import math
from collections.abc import Sequence

import numpy as np
from scipy.special import betaincinv

LEVEL = 0.9


def interval(right: float, wrong: float) -> tuple[float, float]:
    """The shortest that holds 90% of `Beta(right, wrong)`, rounded outwards: to 0.005, or if narrow to 0.001."""
    starts = np.linspace(0, 1 - LEVEL, 41)
    low, high = betaincinv(right, wrong, starts), betaincinv(right, wrong, (starts + LEVEL).clip(max=1))
    best = (high - low).argmin()
    steps = 200 if high[best] - low[best] > 0.02 else 1000
    return math.floor(low[best] * steps) / steps, math.ceil(high[best] * steps) / steps


def of_share(share: float, rows: float) -> tuple[float, float]:
    """For a share of so many independent rows, under a flat prior."""
    return interval(share * rows + 1, (1 - share) * rows + 1)


def balanced(right: Sequence[float], rows: Sequence[float]) -> tuple[float, float]:
    """The mean recall of classes with these counts, and the number of rows of one sample that would be as precise."""
    return float(np.mean(np.divide(right, rows))), len(rows) ** 2 / float(np.sum(1 / np.asarray(rows)))
