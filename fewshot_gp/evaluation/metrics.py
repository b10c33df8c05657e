"""torchmetrics `Metric`s of accuracy and proper scores. Neither batching nor the number of processes changes a result.

Each takes probabilities [M, C] and labels [M], and refuses non-finite values.
"""

import math

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from fewshot_gp.errors import FewShotError

ROWS_AT_ONCE = 2048
_BATCHES = 5


def checked(values: Tensor) -> Tensor:
    """`values`, unless one is not finite."""
    if values.numel() and not torch.stack(values.aminmax()).isfinite().all():
        raise FewShotError("The model predicted values that are not finite, so no metric can be computed.")
    return values


class Collecting(Metric):
    """Keeps a few float64 numbers of every row."""

    full_state_update = False
    table: list[Tensor]

    def __init__(self, columns: int) -> None:
        super().__init__()
        self.add_state("table", [], dist_reduce_fx="cat")
        self._none = torch.empty(0, columns, dtype=torch.float64)
        self.reset()

    def reset(self) -> None:
        super().reset()
        self.table.append(self._none.to(self.device))  # A process that gets no rows must still send this shape.

    def collect(self, *columns: Tensor) -> None:
        self.table.append(torch.stack([checked(column).double() for column in columns], 1))

    def columns(self) -> tuple[Tensor, ...]:
        return dim_zero_cat(self.table).cpu().unbind(1)


def running_sums(keys: Tensor, values: Tensor, counts: Tensor) -> Tensor:
    """The sum of `values` [N] over the first `counts` [K] rows, each at least 1, for rising `keys` [N].

    Rows with equal keys share their values evenly, so the order among them cannot matter.
    """
    totals, sums = torch.zeros(len(values) + 1, dtype=torch.float64), torch.empty(len(counts), dtype=torch.float64)
    totals[1:].copy_(values).cumsum_(0)
    for part, out in zip(counts.split(16 * ROWS_AT_ONCE), sums.split(16 * ROWS_AT_ONCE), strict=True):
        start, end = (torch.searchsorted(keys, keys[part - 1], right=right) for right in (False, True))
        torch.lerp(totals[start], totals[end], (part - start).double() / (end - start), out=out)
    return sums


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
        for part, own in zip(checked(probabilities).split(ROWS_AT_ONCE), labels.split(ROWS_AT_ONCE), strict=True):
            self.total += self.per_row(part.double(), own).sum()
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


class BrierScore(_RowMean):
    """The mean of `Σ_c (p_c − y_c)²` for one-hot `y`: from 0 to 2."""

    def per_row(self, probabilities: Tensor, labels: Tensor) -> Tensor:
        return probabilities.square().sum(1) - 2 * probabilities.gather(1, labels[:, None])[:, 0] + 1


class EpisodeSpread(Collecting):
    """How accuracy varies over episodes. An episode's rows must arrive in one update.

    `ci95` is `1.96 · sd / √episodes`, and needs two episodes. `batch_std` is the population
    standard deviation of the accuracies of 5 consecutive batches of episodes, and needs five.
    """

    def __init__(self) -> None:
        super().__init__(columns=2)

    def update(self, probabilities: Tensor, labels: Tensor, episodes: Tensor) -> None:
        numbers, position, counts = episodes.unique(return_inverse=True, return_counts=True)
        right = checked(probabilities).argmax(-1) == labels
        self.collect(numbers, torch.bincount(position[right], minlength=len(numbers)).double() / counts)

    def compute(self) -> dict[str, Tensor]:
        episodes, accuracies = self.columns()
        accuracies, spread = accuracies[episodes.argsort()], {}
        if len(accuracies) > 1:
            spread["ci95"] = 1.96 * accuracies.std() / math.sqrt(len(accuracies))
        if len(accuracies) >= _BATCHES:
            means = torch.stack([batch.mean() for batch in accuracies.tensor_split(_BATCHES)])
            spread["batch_std"] = means.std(correction=0)
        return spread
