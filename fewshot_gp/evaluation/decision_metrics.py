"""What came of abstaining and of sets, and what the report shows of single rows."""

import torch
from torch import Tensor
from torchmetrics import Metric

from fewshot_gp.calibration.folds import rank_in_class
from fewshot_gp.evaluation.metrics import Collecting, checked

_HISTOGRAM_BINS = 20


class Share(Metric):
    """The mean of values [M], or NaN if there were none."""

    full_state_update = False
    sums: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.add_state("sums", torch.zeros(2, dtype=torch.float64), dist_reduce_fx="sum")

    def update(self, values: Tensor) -> None:
        self.sums[0] += checked(values).sum(dtype=torch.float64)
        self.sums[1] += len(values)

    def compute(self) -> Tensor:
        return self.sums[0] / self.sums[1]


class Histogram(Metric):
    """Counts of values [M] in 20 equal bins from 0 to 1."""

    full_state_update = False
    counts: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.add_state("counts", torch.zeros(_HISTOGRAM_BINS, dtype=torch.long), dist_reduce_fx="sum")

    def update(self, values: Tensor) -> None:
        bins = (checked(values) * _HISTOGRAM_BINS).long().clamp(0, _HISTOGRAM_BINS - 1)
        self.counts += torch.bincount(bins, minlength=_HISTOGRAM_BINS)

    def compute(self) -> Tensor:
        return self.counts


class Confusion(Collecting):
    """Each pair of a label and a predicted class that occurs, and how often, [K, 3]."""

    def __init__(self) -> None:
        super().__init__(columns=2)

    def update(self, probabilities: Tensor, labels: Tensor) -> None:
        self.collect(labels, checked(probabilities).argmax(-1))

    def compute(self) -> Tensor:
        labels, predicted = (column.long() for column in self.columns())
        pairs, counts = (labels << 32 | predicted).unique(return_counts=True)
        return torch.stack([pairs >> 32, pairs & 0xFFFFFFFF, counts], 1)


class ConfidentMistakes(Collecting):
    """The `count` wrong rows with the most confidence, [count, 4].

    The columns are the confidence, the item, the row's position among that item's rows, and the predicted class.
    """

    def __init__(self, count: int) -> None:
        super().__init__(columns=4)
        self.count = count

    def update(self, probabilities: Tensor, labels: Tensor, items: Tensor) -> None:
        confidence, predicted = checked(probabilities).max(-1)
        rows = torch.stack([x.double() for x in (confidence, items, rank_in_class(items), predicted)], 1)
        self.collect(*self._first(rows[predicted != labels]).unbind(1))

    def compute(self) -> Tensor:
        return self._first(torch.stack(self.columns(), 1))

    def _first(self, rows: Tensor) -> Tensor:
        rows = rows[rows[:, 1].argsort(stable=True)]  # Ties go to the earlier item, however rows were batched.
        return rows[rows[:, 0].argsort(descending=True, stable=True)[: self.count]]
