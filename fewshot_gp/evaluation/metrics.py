"""torchmetrics `Metric`s that keep sums and counts, so batching cannot change a result.

Each takes probabilities [M, C] and labels [M], and refuses non-finite values.
"""

import math

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from fewshot_gp.errors import FewShotError

_BATCHES = 5


def _checked(probabilities: Tensor) -> Tensor:
    if not probabilities.isfinite().all():
        raise FewShotError("The model predicted values that are not finite, so no metric can be computed.")
    return probabilities.double()


class _RowMean(Metric):
    """The mean over rows of `per_row`."""

    full_state_update = False
    total: Tensor
    rows: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.add_state("total", torch.zeros((), dtype=torch.float64), dist_reduce_fx="sum")
        self.add_state("rows", torch.tensor(0), dist_reduce_fx="sum")

    def per_row(self, probabilities: Tensor, labels: Tensor) -> Tensor:
        raise NotImplementedError

    def update(self, probabilities: Tensor, labels: Tensor) -> None:
        self.total += self.per_row(_checked(probabilities), labels).sum()
        self.rows += len(labels)

    def compute(self) -> Tensor:
        return self.total / self.rows


class Accuracy(_RowMean):
    """The share of rows whose largest value is at the label. Any scores will do."""

    def per_row(self, probabilities: Tensor, labels: Tensor) -> Tensor:
        return probabilities.argmax(-1) == labels


class NegativeLogLikelihood(_RowMean):
    """The mean of `−log p(label)`, in nats. A probability of 0 counts as the smallest float64."""

    def per_row(self, probabilities: Tensor, labels: Tensor) -> Tensor:
        return -probabilities.gather(1, labels[:, None]).clamp_min(torch.finfo(torch.float64).tiny).log()


class ExpectedCalibrationError(Metric):
    """`Σ_b (n_b / n) |accuracy_b − confidence_b|` over equal-width bins `(b/B, (b+1)/B]` of the largest probability.

    torchmetrics' own gives a confidence of 1 a bin to itself, and applies a softmax if a value exceeds 1 by rounding.
    """

    full_state_update = False
    gaps: Tensor
    rows: Tensor

    def __init__(self, bins: int = 15) -> None:
        super().__init__()
        self.add_state("gaps", torch.zeros(bins, dtype=torch.float64), dist_reduce_fx="sum")
        self.add_state("rows", torch.tensor(0), dist_reduce_fx="sum")

    def update(self, probabilities: Tensor, labels: Tensor) -> None:
        confidence, predicted = _checked(probabilities).max(-1)
        bins = len(self.gaps)
        which = ((confidence * bins).ceil().long() - 1).clamp(0, bins - 1)
        self.gaps += (confidence - (predicted == labels).double()) @ torch.nn.functional.one_hot(which, bins).double()
        self.rows += len(labels)

    def compute(self) -> Tensor:
        return self.gaps.abs().sum() / self.rows


class EpisodeSpread(Metric):
    """How accuracy varies over episodes. An episode's rows must arrive in one update.

    `accuracy_ci95` is `1.96 · sd / √episodes`, and needs two episodes. `accuracy_batch_std` is the population
    standard deviation of the accuracies of 5 consecutive batches of episodes, and needs five.
    """

    full_state_update = False
    episodes: list[Tensor]
    accuracies: list[Tensor]

    def __init__(self) -> None:
        super().__init__()
        self.add_state("episodes", [], dist_reduce_fx="cat")
        self.add_state("accuracies", [], dist_reduce_fx="cat")

    def update(self, probabilities: Tensor, labels: Tensor, episodes: Tensor) -> None:
        numbers, position, counts = episodes.unique(return_inverse=True, return_counts=True)
        right = _checked(probabilities).argmax(-1) == labels
        self.episodes.append(numbers)
        self.accuracies.append(torch.bincount(position[right], minlength=len(numbers)).double() / counts)

    def compute(self) -> dict[str, Tensor]:
        accuracies = dim_zero_cat(self.accuracies)[dim_zero_cat(self.episodes).argsort()]
        spread = {}
        if len(accuracies) > 1:
            spread["accuracy_ci95"] = 1.96 * accuracies.std() / math.sqrt(len(accuracies))
        if len(accuracies) >= _BATCHES:
            means = torch.stack([batch.mean() for batch in accuracies.tensor_split(_BATCHES)])
            spread["accuracy_batch_std"] = means.std(correction=0)
        return spread
