"""Turning an image's anomaly score into a p-value, from the scores of good images that were held out.

The p-value is the chance that a good image scores at least as high. With enough good images it is a conformal p-value,
which holds for any distribution of scores. With fewer it rests on a model: the logarithms of the scores are normal,
their variance has a prior, and no good image scores nearly as high as one with a painted blot.

In shapes, B counts new images, R the held-out images and V the views.
"""

import math
from typing import NamedTuple, Self

import numpy as np
import torch
from scipy.stats import t as student_t
from torch import Tensor

# The prior on the log scores' standard deviation, and how many images it counts as.
_USUAL_SPREAD = 0.27
_PRIOR_IMAGES = 4
# A new good image's log score exceeds that of a view of the only good image by about this much.
_ABOVE_A_VIEW = 0.4
# With n good images, scores fall about as n to the minus this power.
_DECAY = 0.35
_MARGIN_BELOW_VIEWS = 0.2
_SHARE_OF_A_BLOT = 0.7
_TINY = 1e-9
_STEPS = 4000
_ROUNDING = 1e-9


class GoodScores(NamedTuple):
    """The evidence of how good images score.

    Attributes:
        held_out: The scores of good images under a model that lacks their whole group, [R]. Empty if there is only one
            group.
        groups: The number of each one's group, [R].
        of_views: The scores of slightly moved copies of one good image, and last that of a copy with a blot, [V].
    """

    held_out: Tensor
    groups: Tensor
    of_views: Tensor

    @property
    def independent(self) -> int:
        """The number of groups that were held out."""
        return len(self.groups.unique())

    def weights(self) -> Tensor:
        """Return a weight [R] for each held-out image, so that each group's sum to 1."""
        return 1 / self.groups.bincount()[self.groups].double()

    def can_guarantee(self, false_alarm_rate: float) -> bool:
        """Return whether there are enough groups for a conformal p-value to be as low as `false_alarm_rate`."""
        return self.independent >= images_needed(false_alarm_rate)

    def ceiling(self) -> float:
        """Return a score that the model lets no good image pass: well below the blot's, unless a good image has."""
        return max(_TINY, _SHARE_OF_A_BLOT * float(self.of_views[-1]), *self.held_out.tolist())

    def log_normal(self) -> tuple[float, float, float]:
        """Return the degrees of freedom, the centre and the scale of Student's t for a new good image's log score."""
        view = float(self.of_views[:-1].clamp_min(_TINY).log().mean())
        count = self.independent
        if not count:
            return _PRIOR_IMAGES, view + _ABOVE_A_VIEW, _USUAL_SPREAD
        logs = self.held_out.clamp_min(_TINY).log().double()
        mean = float(self.weights() @ logs) / count
        freedom = _PRIOR_IMAGES + count - 1
        variance = (_PRIOR_IMAGES * _USUAL_SPREAD**2 + float(self.weights() @ (logs - mean).square())) / freedom
        centre = mean + _DECAY * math.log(1 - 1 / max(count, 2))  # The final model has one more group.
        # Near copies that were not recognised score far too low.
        centre = max(centre, view + _ABOVE_A_VIEW - _DECAY * math.log(count) - _MARGIN_BELOW_VIEWS)
        return freedom, centre, math.sqrt(variance * (1 + 1 / count))


def images_needed(false_alarm_rate: float) -> int:
    """Return the number of independent good images from which a `false_alarm_rate` can be guaranteed."""
    return math.ceil(1 / false_alarm_rate - 1 - _ROUNDING)


class Alarm(NamedTuple):
    """The rule that gives p-values, and flags the images whose p-value is at most the false alarm rate.

    A p-value is the weight of the reference scores that are at least as high, plus the weight of the image itself,
    divided by the total weight. Under the model, the reference scores are its quantiles.

    Attributes:
        scores: The reference scores.
        weights: Their weights, in float64.
        false_alarm_rate: The share of good images that may be flagged.
        calibrated: Whether the reference scores are those of held-out images, so that the rate is guaranteed.
    """

    scores: Tensor
    weights: Tensor
    false_alarm_rate: float
    calibrated: bool

    @classmethod
    def of(cls, good: GoodScores, false_alarm_rate: float) -> Self:
        """Return the rule for a `false_alarm_rate`, given the scores of `good` images."""
        if good.can_guarantee(false_alarm_rate):
            return cls(good.held_out, good.weights(), false_alarm_rate, True)
        model = student_t(*good.log_normal())
        quantiles = model.ppf(np.arange(1, _STEPS) / _STEPS * model.cdf(math.log(good.ceiling())))
        scores = torch.tensor(quantiles, device=good.of_views.device).exp()
        return cls(scores.float(), torch.ones_like(scores), false_alarm_rate, False)

    def p_values(self, scores: Tensor) -> Tensor:
        """Return the p-values [B] of images with these `scores` [B], in float64."""
        return (1 + (self.scores >= scores[:, None]).double() @ self.weights) / (1 + self.weights.sum())

    @property
    def threshold(self) -> float:
        """The score above which an image is flagged."""
        ordered, order = self.scores.sort(descending=True)
        p_values_at = (1 + self.weights[order].cumsum(0)) / (1 + self.weights.sum())
        return float(ordered[p_values_at > self.false_alarm_rate + _ROUNDING][0])
