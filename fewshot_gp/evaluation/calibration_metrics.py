"""How far probabilities are from frequencies. Each metric takes values in [0, 1] [M, C], and labels [M].

torchmetrics' own ECE gives a confidence of 1 a bin to itself, and applies a softmax if a value exceeds 1 by rounding.
"""

from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from fewshot_gp.evaluation.metrics import ROWS_AT_ONCE, checked, running_sums

BINS = 15
_ENTRIES_AT_ONCE = 2_000_000


class Reliability(Metric):
    """The rows, mean confidence and accuracy of equal-width bins `(b/B, (b+1)/B]` of the largest probability.

    `compute` gives those three, each [B], with zeros for an empty bin.
    """

    full_state_update = False
    sums: Tensor

    def __init__(self, bins: int = BINS) -> None:
        super().__init__()
        self.add_state("sums", torch.zeros(3, bins, dtype=torch.float64), dist_reduce_fx="sum")

    def update(self, probabilities: Tensor, labels: Tensor) -> None:
        confidence, predicted = checked(probabilities).max(-1)
        confidence, bins = confidence.double(), self.sums.shape[1]
        which = ((confidence * bins).ceil().long() - 1).clamp(0, bins - 1)
        rows = torch.stack([torch.ones_like(confidence), confidence, (predicted == labels).double()])
        self.sums += rows @ torch.nn.functional.one_hot(which, bins).double()

    def compute(self) -> Tensor:
        return torch.cat([self.sums[:1], self.sums[1:] / self.sums[0].clamp_min(1)])


class ExpectedCalibrationError(Reliability):
    """`Σ_b (n_b / n) |accuracy_b − confidence_b|`."""

    def compute(self) -> Tensor:
        rows, confidence, accuracy = super().compute()
        return rows @ (accuracy - confidence).abs() / rows.sum()


class MaximumCalibrationError(Reliability):
    """`max_b |accuracy_b − confidence_b|`. A bin of a few rows can decide it."""

    def compute(self) -> Tensor:
        _, confidence, accuracy = super().compute()
        return (accuracy - confidence).abs().max()


class ThresholdedAdaptiveCalibrationError(Metric):
    """Nixon et al.'s TACE: the mean of `|frequency − mean probability|` over classes and their bins.

    Each class's probabilities above `threshold` are cut into `bins` of equal count, the first ones larger by one.
    Empty bins are left out, and with no probability above the threshold it is 0. Each such probability is kept, to
    float32's precision, in one int64: its class, then its bits, then whether that class is the label.
    """

    full_state_update = False
    entries: list[Tensor]

    def __init__(self, bins: int = BINS, threshold: float = 0.01) -> None:
        super().__init__()
        self.bins, self.threshold = bins, threshold
        self.add_state("entries", [], dist_reduce_fx="cat")
        self.reset()

    def reset(self) -> None:
        super().reset()
        self.entries.append(torch.empty(0, dtype=torch.long, device=self.device))

    def update(self, probabilities: Tensor, labels: Tensor) -> None:
        for part, own in zip(checked(probabilities).split(ROWS_AT_ONCE), labels.split(ROWS_AT_ONCE), strict=True):
            rows, classes = (part > self.threshold).nonzero(as_tuple=True)
            bits = part[rows, classes].float().view(torch.int32).long()  # Positive floats sort as their bits do.
            self.entries.append((classes << 32 | bits << 1 | (own[rows] == classes)).sort().values)

    def compute(self) -> Tensor:
        parts: Any = self.entries
        if isinstance(parts, Tensor):  # Gathered from several processes, and no longer in sorted runs.
            parts = [part.sort().values for part in parts.split(_ENTRIES_AT_ONCE)]
        classes = max((int(part[-1] >> 32) + 1 for part in parts if len(part)), default=0)
        starts = torch.arange(classes + 1, device=self.device) << 32
        by_class = zip(*(part.split(torch.searchsorted(part, starts).diff().tolist()) for part in parts), strict=True)
        gaps = [self._gaps(entries.sort().values.cpu()) for entries in map(torch.cat, by_class) if len(entries)]
        return torch.cat(gaps).mean() if gaps else torch.zeros((), dtype=torch.float64)

    def _gaps(self, entries: Tensor) -> Tensor:
        """From one class's sorted entries to the gap of each of its bins."""
        probabilities = (entries >> 1).bitwise_and_(0x7FFFFFFF).int().view(torch.float32)
        excess = (entries & 1).double().sub_(probabilities)
        sizes = torch.tensor([len(part) for part in entries.tensor_split(min(self.bins, len(entries)))])
        sums = running_sums(probabilities, excess, sizes.cumsum(0))
        return (sums.diff(prepend=sums.new_zeros(1)) / sizes).abs()
