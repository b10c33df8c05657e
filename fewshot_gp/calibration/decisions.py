"""Abstaining and conformal sets, with thresholds from held-out rows."""

import bisect
import logging
import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from scipy.special import bdtr
from torch import Tensor

from fewshot_gp.errors import FewShotError

log = logging.getLogger(__name__)

# A model that is nearly always right would otherwise refuse answers that it is almost sure of.
_CONFIDENT = 0.9
_SHORT_MODELS = 0.1
_ROUNDING = 1e-6


@dataclass(frozen=True)
class Policy:
    """How careful a model is.

    Attributes:
        coverage: The share of images whose set should hold their class.
        abstain_rate: The most of the held-out rows that it would abstain on. With 0 it never abstains.
    """

    coverage: float = 0.9
    abstain_rate: float = 0.1

    def __post_init__(self) -> None:
        if not 0 < self.coverage < 1:
            raise FewShotError(f"coverage must be a fraction between 0 and 1, such as 0.9, but it is {self.coverage}.")
        if not 0 <= self.abstain_rate < 1:
            raise FewShotError(f"abstain_rate must be from 0 to below 1, such as 0.1, but it is {self.abstain_rate}.")


class Sample(NamedTuple):
    """Held-out values in rising order, and how many rows each stands for. Both are float64 [M]."""

    values: Tensor
    weights: Tensor

    @classmethod
    def of(cls, values: Tensor, weights: Tensor | None = None) -> Self:
        values, order = values.detach().cpu().double().sort()
        return cls(values, torch.ones_like(values) if weights is None else weights.cpu().double()[order])

    def bound(self, share: float, upper: bool = False) -> float | None:
        """What a new value falls below, or with `upper` exceeds, with a chance of at most `share`.

        Among `n` rows it is the `⌊share (n + 1)⌋`-th from that end. With too few rows there is none.
        """
        values, weights = (x.flip(0) if upper else x for x in self)
        beyond = int((weights.cumsum(0) <= share * (weights.sum() + 1) + _ROUNDING).sum())
        return float(values[beyond - 1]) if beyond else None

    def rank(self, values: Tensor) -> Tensor:
        """The share of the sample below each of `values`, with ties counting half."""
        below = torch.cat([self.weights.new_zeros(1), self.weights.cumsum(0)])
        ends = [torch.searchsorted(self.values, values.cpu().double(), right=right) for right in (False, True)]
        return ((below[ends[0]] + below[ends[1]]) / (2 * below[-1])).to(values.device)


def conformity(probabilities: Tensor) -> Tensor:
    """Each class's probability, but 1 for the likeliest, so that no set is empty: [M, C] to [M, C]."""
    return probabilities.scatter(1, probabilities.argmax(1, keepdim=True), 1)


def binomial_quantile(level: float, trials: int, chance: float) -> int:
    """The least `k` with `P(X ≤ k) ≥ level`. scipy.stats has it, but takes most of a second to import."""
    return bisect.bisect_left(range(trials), level, key=lambda k: bdtr(k, trials, chance))


def _rows_needed(coverage: float) -> int:
    return math.ceil(coverage / (1 - coverage) - _ROUNDING)


class HeldOut(NamedTuple):
    """What a model made of rows that it was not fitted on. A part that could not be had is None.

    Attributes:
        conformity: Of each row's own class.
        confidence: Each row's largest probability.
        variance: Each row's posterior variance.
    """

    conformity: Sample | None = None
    confidence: Sample | None = None
    variance: Sample | None = None

    @classmethod
    def of(
        cls, probabilities: Tensor, labels: Tensor, variance: Tensor | None = None, weights: Tensor | None = None
    ) -> Self:
        """From calibrated probabilities [M, C] and three [M]."""
        own = conformity(probabilities).gather(1, labels[:, None])[:, 0]
        return cls(*(None if x is None else Sample.of(x, weights) for x in (own, probabilities.amax(1), variance)))

    def sets(self, probabilities: Tensor, coverage: float) -> Tensor:
        """A mask [M, C] of the classes whose conformity reaches `least_conformity`.

        Where there is none, a set is instead the likeliest classes up to a total probability of `coverage`.
        """
        if (least := self.least_conformity(coverage)) is not None:
            return conformity(probabilities) >= least
        ordered, order = probabilities.sort(dim=1, descending=True, stable=True)
        return torch.empty_like(order, dtype=torch.bool).scatter_(1, order, ordered.cumsum(1) - ordered < coverage)

    def least_conformity(self, coverage: float) -> float | None:
        """The `k`-th lowest of the `n` held-out rows', or None if `n < coverage / (1 − coverage)`.

        The usual `k = ⌊(1 − coverage)(n + 1)⌋` is right on average, and leaves half of all fitted models short. Here
        `k` is the lowest decile of `Binomial(n, 1 − coverage)`, but at least 1, which leaves one model in ten short.
        """
        if self.conformity is None or round(rows := float(self.conformity.weights.sum())) < _rows_needed(coverage):
            return None
        decile = binomial_quantile(_SHORT_MODELS, round(rows), 1 - coverage)
        sure = self.conformity.bound(min(1 - coverage, decile / (rows + 1)))
        return float(self.conformity.values[0]) if sure is None else sure

    def warn_unless_it_supports(self, coverage: float, calibrated: bool = True) -> None:
        if self.confidence is None or not calibrated:
            log.warning("No labelled image could be held out for this task, so the answers count as uncalibrated.")
        if self.least_conformity(coverage) is None:
            needed = _rows_needed(coverage)
            log.warning(
                f"Conformal sets at {100 * coverage:g}% need {needed:,} held-out images, and this model had fewer. "
                "Its sets rest on its probabilities alone, and may cover less."
            )

    def limits(self, rate: float) -> tuple[float, float]:
        """The least confidence and the most variance that are answered. Each refuses an equal part of `rate`.

        Where rows are too few for that, a limit is the most extreme of them. With no labelled row, the least
        confidence is 1/2: the answer must be likelier right than wrong.
        """
        if rate == 0:
            return 0.0, torch.inf
        share = rate if self.variance is None else rate / 2
        least, most = 0.5, torch.inf
        if self.confidence is not None:
            least = min(_CONFIDENT, self.confidence.bound(share) or float(self.confidence.values[0]))
        if self.variance is not None:
            most = self.variance.bound(share, upper=True) or float(self.variance.values[-1])
        return least, most

    def abstains(self, probabilities: Tensor, variance: Tensor, rate: float) -> Tensor:
        """A mask [M] of the rows beyond either of the `limits`."""
        least, most = self.limits(rate)
        return (probabilities.amax(1) < least) | (variance > most)

    def tensors(self) -> dict[str, Tensor]:
        return {name: torch.stack(part) for name, part in self._asdict().items() if part is not None}

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor]) -> Self:
        return cls(**{name: Sample(*tensor.cpu()) for name, tensor in tensors.items()})
