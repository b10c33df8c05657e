"""Deciding when to abstain and which classes go into a conformal set, with thresholds from held-out rows.

A held-out row is a labelled image that the model predicted without being fitted on it. A conformal set is a set of
classes that holds the true class for a chosen share of images. In shapes, M counts rows and C classes.
"""

import bisect
import logging
import math
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from scipy.special import bdtr, betainc
from torch import Tensor

from fewshot_gp.calibration.intervals import interval, of_share
from fewshot_gp.errors import FewShotError

log = logging.getLogger(__name__)

LEAST_CONFIDENCE = 0.5
"""An answer with less confidence is more likely wrong than right, and so is abstained on."""

# A model that is nearly always right would otherwise refuse answers that it is almost sure of.
_CONFIDENT = 0.9
# The share of fitted models that may miss the requested coverage or error rate, through an unlucky held-out sample.
_SHORT_MODELS = 0.1
_ROUNDING = 1e-6
# The most independent rows that one class's queries count as, however many episodes they come from.
_ROWS_A_CLASS = 5
_MOST_CLASSES_KEPT = 200


@dataclass(frozen=True)
class Policy:
    """The settings that decide how large a model's conformal sets are, and when it abstains.

    Attributes:
        coverage: The share of images whose conformal set should hold their class.
        abstain_rate: The share of held-out images to abstain on: those with the lowest confidence or the highest
            variance. The model also abstains whenever its confidence is below 0.5. With 0 it never abstains.
        max_error: If set, the model abstains on enough images for at most this share of its answers to be wrong.
    """

    coverage: float = 0.9
    abstain_rate: float = 0.1
    max_error: float | None = None

    def __post_init__(self) -> None:
        if not 0 < self.coverage < 1:
            raise FewShotError(f"coverage must be a fraction between 0 and 1, such as 0.9, but it is {self.coverage}.")
        if not 0 <= self.abstain_rate < 1:
            raise FewShotError(f"abstain_rate must be from 0 to below 1, such as 0.1, but it is {self.abstain_rate}.")
        if self.max_error is not None and not 0 < self.max_error < 1:
            raise FewShotError(
                f"max_error must be a fraction between 0 and 1, such as 0.05, but it is {self.max_error}."
            )

    def asked(self, coverage: float | None, abstain_rate: float | None, max_error: float | None) -> "Policy":
        """Return this policy with the values that a caller asked for in place of its own.

        Args:
            coverage: The new coverage, or None to keep it.
            abstain_rate: The new rate, or None to keep it. Given without `max_error`, it clears the stored one.
            max_error: The new largest error rate, or None.
        """
        error = max_error if max_error is not None or abstain_rate is not None else self.max_error
        rate = self.abstain_rate if abstain_rate is None else abstain_rate
        return Policy(self.coverage if coverage is None else coverage, rate, error)


class Sample(NamedTuple):
    """A weighted sample of one quantity, such as the confidence, over held-out rows.

    Attributes:
        values: The values in rising order, float64 [M].
        weights: How many independent rows each value counts as, float64 [M].
    """

    values: Tensor
    weights: Tensor

    @classmethod
    def of(cls, values: Tensor, weights: Tensor | None = None) -> Self:
        """Build a sample on the CPU from unsorted values.

        Args:
            values: The values, [M].
            weights: Their weights, [M]. By default each is 1.
        """
        values, order = values.detach().cpu().double().sort()
        return cls(values, torch.ones_like(values) if weights is None else weights.cpu().double()[order])

    def bound(self, share: float, upper: bool = False) -> float | None:
        """Return a threshold that a new value falls below with a chance of at most `share`.

        Args:
            share: The largest chance allowed.
            upper: Return instead a threshold that a new value exceeds with at most that chance.

        Returns:
            Among `n` rows, the `⌊share (n + 1)⌋`-th value from that end. None if there are too few rows.
        """
        values = self.values.flip(0) if upper else self.values
        weights = self.weights.flip(0) if upper else self.weights
        beyond = int((weights.cumsum(0) <= share * (weights.sum() + 1) + _ROUNDING).sum())
        return float(values[beyond - 1]) if beyond else None

    def rank(self, values: Tensor) -> Tensor:
        """Return the share of the sample that lies below each of `values`, with ties counting half."""
        cumulative = torch.cat([self.weights.new_zeros(1), self.weights.cumsum(0)])
        queries = values.cpu().double()
        below = cumulative[torch.searchsorted(self.values, queries)]
        at_or_below = cumulative[torch.searchsorted(self.values, queries, right=True)]
        return ((below + at_or_below) / (2 * cumulative[-1])).to(values.device)


def conformity(probabilities: Tensor) -> Tensor:
    """Return the scores that decide which classes enter a conformal set.

    Args:
        probabilities: Calibrated probabilities, [M, C].

    Returns:
        The same values, [M, C], except that each row's likeliest class has 1, so that no set is empty.
    """
    return probabilities.scatter(1, probabilities.argmax(1, keepdim=True), 1)


def with_shares(probabilities: Tensor, shares: Tensor) -> Tensor:
    """Return `probabilities` [M, C] for equally common classes as those for classes with these `shares` [C]."""
    weighted = probabilities.double().clamp_min(1e-30) * shares.to(probabilities.device)
    return weighted / weighted.sum(1, keepdim=True)


def binomial_quantile(level: float, trials: int, chance: float) -> int:
    """Return the smallest `k` with `P(X ≤ k) ≥ level`, for a binomial variable `X`.

    Args:
        level: The quantile's level, from 0 to 1.
        trials: The number of trials.
        chance: The chance of success in each.
    """
    # scipy.stats has this, but takes most of a second to import.
    return bisect.bisect_left(range(trials), level, key=lambda k: bdtr(k, trials, chance))


def weights_of_episodes(labels: Tensor, classes: int) -> Tensor:
    """Return weights for held-out queries of episodes, so that they count as at most five rows for each class.

    New episodes have new classes, so many queries from a few classes say less than their number suggests.

    Args:
        labels: The queries' labels, [M]. Only their number and device are used.
        classes: The number of classes that the episodes were drawn from.

    Returns:
        Equal weights of at most 1, float64 [M].
    """
    return torch.full_like(labels, min(1, _ROWS_A_CLASS * classes / len(labels)), dtype=torch.float64)


def _guarantees(max_error: float, wrong: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return whether each pair of counts shows, with 90% certainty, that the error rate is below `max_error`."""
    return betainc(wrong + 0.5, right + 0.5, max_error) >= 1 - _SHORT_MODELS


def _rows_needed(coverage: float) -> int:
    """Return the fewest held-out rows from which conformal sets with this coverage can be calibrated."""
    return math.ceil(coverage / (1 - coverage) - _ROUNDING)


class HeldOut(NamedTuple):
    """A model's results on held-out rows, from which its thresholds come. A part that is not available is None.

    Attributes:
        conformity: The probability of each row's true class, or 1 if that class was predicted.
        confidence: Each row's largest probability.
        variance: Each row's posterior variance.
        mistakes: The confidence of each row that was predicted wrongly.
        accuracy: The two parameters of a Beta distribution on the class-balanced accuracy on new images.
        is_pessimistic: Whether the rows were predicted by models that are clearly weaker than the final one. That is a
            margin in itself, so the conformal sets get less of their own.
        predictions: Each row's label, its weight and its C probabilities, [M, 2 + C], from which `with_shares` sets the
            thresholds again.
    """

    conformity: Sample | None = None
    confidence: Sample | None = None
    variance: Sample | None = None
    mistakes: Sample | None = None
    accuracy: tuple[float, float] | None = None
    is_pessimistic: bool = False
    predictions: Tensor | None = None

    @classmethod
    def of(
        cls, probabilities: Tensor, labels: Tensor, variance: Tensor | None = None, weights: Tensor | None = None
    ) -> Self:
        """Build the record from a model's predictions for held-out rows.

        Args:
            probabilities: Calibrated probabilities, [M, C].
            labels: The true classes, [M].
            variance: The posterior variances, [M], if the model has them.
            weights: How many independent rows each row counts as, [M]. By default 1.
        """
        true_class_conformity = conformity(probabilities).gather(1, labels[:, None])[:, 0]
        confidence = probabilities.amax(1)
        wrong = probabilities.argmax(1) != labels
        weights = torch.ones_like(confidence) if weights is None else weights
        return cls(
            conformity=Sample.of(true_class_conformity, weights),
            confidence=Sample.of(confidence, weights),
            variance=None if variance is None else Sample.of(variance, weights),
            mistakes=Sample.of(confidence[wrong], weights[wrong]),
            accuracy=(float(weights[~wrong].sum()) + 0.5, float(weights[wrong].sum()) + 0.5),  # Jeffreys' prior.
        )

    def with_predictions(self, probabilities: Tensor, labels: Tensor, weights: Tensor) -> Self:
        """Return the record with the rows' `probabilities` [M, C], `labels` [M] and `weights` [M] kept in it."""
        if probabilities.shape[1] > _MOST_CLASSES_KEPT:
            return self
        return self._replace(predictions=torch.cat([labels[:, None], weights[:, None], probabilities], 1).cpu().float())

    def with_shares(self, shares: Tensor) -> "HeldOut":
        """Return the record for images whose classes have these `shares` [C], with probabilities that allow for them.

        Without `predictions`, only the variances remain, so that sets and abstention rest on the probabilities alone.
        """
        if self.predictions is None:
            return HeldOut(variance=self.variance)
        labels, weights = self.predictions[:, 0].long(), self.predictions[:, 1].double()
        ratios = shares[labels]
        if not ratios.any():
            return HeldOut(variance=self.variance)
        # The weights add up to the number of equal rows that would say as much.
        weights = weights * ratios * (weights @ ratios) / (weights @ ratios.square())
        probabilities = with_shares(self.predictions[:, 2:].double(), shares)
        occurs = ratios > 0
        found = HeldOut.of(probabilities[occurs], labels[occurs], None, weights[occurs])
        return found._replace(variance=self.variance, is_pessimistic=self.is_pessimistic)

    def set_limits(self, coverage: float) -> tuple[float, float]:
        """Return the two thresholds that put a class into a conformal set.

        A few held-out rows estimate `least_conformity` badly. So a set also takes the likeliest classes until their
        probabilities add up to `1 − 0.7 (1 − coverage)(1 + n / 20)`, for `n` rows, or without the 0.7 if the rows are
        pessimistic. Without a least conformity, that total is at least `coverage`. Models saved by release 0.1.0 have
        no `accuracy`. Their sets add up to `coverage` if there is no least conformity, and otherwise need no total.

        Args:
            coverage: The share of sets that should hold the true class.

        Returns:
            The least conformity that puts a class into a set, and the total probability that every set must reach.
        """
        least = self.least_conformity(coverage)
        allowed_misses = (1.0 if self.is_pessimistic else 0.7) * (1 - coverage)
        total = 1 - allowed_misses * (1 + self.rows / 20) if self.accuracy else 0
        if least is None:
            return 1.0, max(total, coverage)
        return least, total

    def sets(self, probabilities: Tensor, coverage: float) -> Tensor:
        """Return each row's conformal set, by the thresholds of `set_limits`.

        Args:
            probabilities: Calibrated probabilities, [M, C].
            coverage: The share of sets that should hold the true class.

        Returns:
            A mask [M, C] of the classes in each set.
        """
        least, total = self.set_limits(coverage)
        found = conformity(probabilities) >= least
        if total <= 0:
            return found
        ordered, order = probabilities.sort(dim=1, descending=True, stable=True)
        return found | torch.empty_like(found).scatter_(1, order, ordered.cumsum(1) - ordered < total)

    @property
    def rows(self) -> float:
        """The number of independent labelled rows that the held-out rows count as."""
        return 0.0 if self.conformity is None else float(self.conformity.weights.sum())

    def accuracy_interval(self) -> tuple[float, float]:
        """Return a 90% interval `(low, high)` for the accuracy on new images, or `(0, 1)` if nothing is known."""
        if self.accuracy is not None:
            return interval(*self.accuracy)
        if self.conformity is None:
            return 0.0, 1.0
        return of_share(float(self.conformity.weights[self.conformity.values == 1].sum()) / self.rows, self.rows)

    def confidence_for(self, max_error: float) -> float:
        """Return the confidence that an answer needs for the error rate of the answers to stay within `max_error`.

        Take the `m` most confident held-out rows. Let `k` be their number of errors, plus 0.4 of any further errors
        that their confidences predict. The threshold is the confidence at the largest `m` for which
        `Beta(k + ½, m − k + ½)` has 90% of its mass below `max_error`, so nine models in ten meet the target.

        That bounds the error when classes are equally common, where easy classes make up for hard ones. A hard class
        may be the common one in practice, so the threshold is also at least `1 − max_error`.

        Args:
            max_error: The largest share of the answers that may be wrong.

        Returns:
            The threshold, or infinity if none can guarantee that error rate.
        """
        if self.confidence is None:
            return torch.inf
        kept = _guarantees(max_error, *self._errors_by_confidence())
        if not kept.any():
            return torch.inf
        return max(float(self.confidence.values.flip(0)[kept].min()), 1 - max_error)

    def _errors_by_confidence(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the weighted counts of wrong and of right answers among the `m` most confident rows, for every `m`."""
        assert self.confidence is not None
        if self.mistakes is None:
            raise FewShotError("This model was saved without its held-out mistakes. Fit it again to use max_error.")
        values, weights = (x.flip(0) for x in self.confidence)
        mistakes_at_or_above = torch.cat([self.mistakes.weights.flip(0).cumsum(0).flip(0), weights.new_zeros(1)])
        observed = mistakes_at_or_above[torch.searchsorted(self.mistakes.values, values)]
        errors = observed + 0.4 * ((weights * (1 - values)).cumsum(0) - observed).clamp_min(0)
        return errors.numpy(), (weights.cumsum(0) - errors).clamp_min(0).numpy()

    def warn_unless_it_can_keep(self, max_error: float | None) -> None:
        """Log a warning if no threshold can guarantee `max_error`, with an estimate of how many more labels would.

        Args:
            max_error: The largest share of the answers that may be wrong. With None, nothing is checked.
        """
        if max_error is None or self.confidence_for(max_error) < torch.inf:
            return
        wrong, right = self._errors_by_confidence() if self.confidence else (np.zeros(1), np.ones(1))
        factors = 1.2 ** np.arange(1, 60)[:, None]
        enough = _guarantees(max_error, factors * wrong, factors * right).any(1)
        remedy = (
            "Even its most confident answers are wrong more often than that, so this needs a better model. "
            "Add labels, or try other encoders."
        )
        if enough.any():
            more = math.ceil(float(factors[enough][0, 0]) * (self.rows or 1) - self.rows)
            remedy = f"{'About' if self.confidence else 'At least'} {more:,} more labelled images would be enough."
        log.warning(
            "The labelled images are too few, or too often misjudged, to guarantee an error rate of "
            f"{100 * max_error:g}%, so the model abstains on every image. {remedy}"
        )

    def least_conformity(self, coverage: float) -> float | None:
        """Return the conformity that a class needs to enter a conformal set.

        It is the `k`-th lowest conformity of the `n` held-out rows. The usual `k = ⌊(1 − coverage)(n + 1)⌋` is right on
        average, but half of all fitted models then cover too little. Here `k` is the lowest decile of
        `Binomial(n, 1 − coverage)`, and at least 1, so only one model in ten does. If `is_pessimistic` is set, the rows
        have that margin already, and the usual `k` is kept.

        Args:
            coverage: The share of sets that should hold the true class.

        Returns:
            The threshold, or None if there are too few rows: `n < coverage / (1 − coverage)`.
        """
        rows = self.rows
        if self.conformity is None or round(rows) < _rows_needed(coverage):
            return None
        misses = 1 - coverage
        if not self.is_pessimistic:
            misses = min(misses, binomial_quantile(_SHORT_MODELS, round(rows), misses) / (rows + 1))
        threshold = self.conformity.bound(misses)
        return float(self.conformity.values[0]) if threshold is None else threshold

    def warn_unless_it_supports(self, coverage: float, calibrated: bool = True) -> None:
        """Log warnings if the model is uncalibrated, or has too few held-out rows for conformal sets.

        Args:
            coverage: The share of sets that should hold the true class.
            calibrated: False if the caller knows that the probabilities are not calibrated for the task at hand.
        """
        if self.confidence is None or not calibrated:
            log.warning("No labelled image could be held out for this task, so the answers count as uncalibrated.")
        if self.least_conformity(coverage) is None:
            needed = _rows_needed(coverage)
            log.warning(
                f"Conformal sets at {100 * coverage:g}% need {needed:,} held-out images, and this model had fewer. "
                "Its sets rest on its probabilities alone, and may cover less."
            )

    def limits(self, rate: float, max_error: float | None = None) -> tuple[float, float]:
        """Return the thresholds on confidence and variance beyond which the model abstains.

        Each threshold refuses half of `rate`. A model without a variance uses confidence alone. If there are too few
        held-out rows for such a quantile, their most extreme value is used. The threshold on confidence is then kept
        between 0.5 and 0.9.

        Args:
            rate: The share of held-out rows to abstain on. With 0 and no `max_error`, the model never abstains.
            max_error: If given, the threshold on confidence is `confidence_for(max_error)` instead.

        Returns:
            The lowest confidence and the highest variance that still get an answer.
        """
        if max_error is not None:
            return self.confidence_for(max_error), self.limits(rate)[1]
        if rate == 0:
            return 0.0, torch.inf
        share = rate if self.variance is None else rate / 2
        least = LEAST_CONFIDENCE
        most = torch.inf
        if self.confidence is not None:
            least_usual = self.confidence.bound(share) or float(self.confidence.values[0])
            least = max(least, min(least_usual, _CONFIDENT))
        if self.variance is not None:
            most = self.variance.bound(share, upper=True) or float(self.variance.values[-1])
        return least, most

    def abstains(self, probabilities: Tensor, variance: Tensor, rate: float, max_error: float | None = None) -> Tensor:
        """Decide which rows to abstain on, by the thresholds of `limits`.

        Args:
            probabilities: Calibrated probabilities, [M, C].
            variance: The rows' posterior variances, [M].
            rate: The share of held-out rows to abstain on.
            max_error: The largest share of the answers that may be wrong, or None.

        Returns:
            A mask [M] of the rows whose confidence is too low or whose variance is too high.
        """
        least, most = self.limits(rate, max_error)
        return (probabilities.amax(1) < least) | (variance > most)

    def reasons(self, confidence: float, variance: float | None, policy: Policy) -> list[str]:
        """Explain why the model abstains on one image.

        Args:
            confidence: The image's largest probability.
            variance: Its posterior variance, or None if the model has none.
            policy: The settings that decide the thresholds.

        Returns:
            A sentence for each threshold that the image is beyond. The list is empty if the model answers.
        """
        least, most = self.limits(policy.abstain_rate, policy.max_error)
        target = "" if policy.max_error is None else f"an error rate of at most {100 * policy.max_error:g}%"
        reasons = []
        if least == torch.inf:
            reasons.append(f"The labelled images are too few, or too often misjudged, to guarantee {target}.")
        elif confidence < least:
            # Rounding in opposite directions keeps the sentence true where the two are close.
            shown = math.floor(1000 * confidence) / 1000
            needed = math.ceil(1000 * least) / 1000
            reasons.append(
                f"Its confidence of {shown:.1%} is below the {needed:.1%} needed for {target or 'an answer'}."
            )
        if variance is not None and variance > most:
            reasons.append("It is unlike the labelled images, so it may belong to none of the classes.")
        return reasons

    def tensors(self) -> dict[str, Tensor]:
        """Return the available parts as tensors by name, for saving."""
        parts = {name: torch.stack(part) for name, part in self._asdict().items() if isinstance(part, Sample)}
        if self.accuracy:
            parts["accuracy"] = torch.tensor(self.accuracy, dtype=torch.float64)
        if self.predictions is not None:
            parts["predictions"] = self.predictions
        if self.is_pessimistic:
            parts["is_pessimistic"] = torch.ones(1, dtype=torch.float64)
        return parts

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor]) -> Self:
        """Rebuild the record from the `tensors` that were saved.

        Unknown names are ignored, since models of formats 2 and 3 stored a part that is no longer read.
        """
        parts: dict[str, Any] = {"is_pessimistic": "is_pessimistic" in tensors}
        if "predictions" in tensors:
            parts["predictions"] = tensors["predictions"].cpu()
        for name in (tensors.keys() & cls._fields) - parts.keys():
            stored = tensors[name].cpu()
            parts[name] = tuple(stored.tolist()) if name == "accuracy" else Sample(*stored)
        return cls(**parts)
