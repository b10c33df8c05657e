"""How well a score orders rows: mistakes behind right answers, and outliers behind test images."""

import torch
from sklearn.metrics import auc, roc_curve
from torch import Tensor

from fewshot_gp.evaluation.metrics import Collecting, checked, running_sums

_POINTS = 200


class RiskCoverage(Collecting):
    """The error rate among the `k` most confident of `n` rows, against `k / n`. Takes probabilities [M, C], labels [M].

    `risk_coverage` is the coverages and risks of up to 200 points, [2, K]. `aurc` is the mean risk over all `k`.
    """

    def __init__(self) -> None:
        super().__init__(columns=1)

    def update(self, probabilities: Tensor, labels: Tensor) -> None:
        confidence, predicted = checked(probabilities).max(-1)
        # The last bit says whether the row is wrong, so that one sort in place orders both.
        self.collect(((-confidence.double()).view(torch.long) & ~1 | (predicted != labels)).view(torch.float64))

    def compute(self) -> dict[str, Tensor]:
        (doubt,) = self.columns()
        doubt.numpy().sort()
        wrong = (doubt.view(torch.long) & 1).bool()
        doubt.view(torch.long).bitwise_and_(~1)
        kept = torch.arange(1, len(doubt) + 1, dtype=torch.int32)
        risk = running_sums(doubt, wrong, kept).div_(kept)
        shown = (torch.arange(1, _POINTS + 1) * len(kept) - 1).div(_POINTS, rounding_mode="floor").unique()
        return {"risk_coverage": torch.stack([kept[shown].double() / len(kept), risk[shown]]), "aurc": risk.mean()}


class Separation(Collecting):
    """Takes scores [M] on any scale, which should be larger for outliers, and whether the rows are outliers.

    `auroc` is the chance that an outlier scores above an ordinary row, with ties counting half. `fpr95` is the share
    of outliers that pass the lowest threshold which 95% of ordinary rows pass. torchmetrics' own AUROC squashes any
    batch that has a value outside [0, 1].
    """

    def __init__(self) -> None:
        super().__init__(columns=2)

    def update(self, scores: Tensor, outliers: bool) -> None:
        self.collect(scores, torch.full_like(scores, outliers))

    def compute(self) -> dict[str, Tensor]:
        scores, outliers = self.columns()
        if len(outliers.unique()) < 2:
            return {}
        passed_outliers, passed, _ = roc_curve(outliers == 0, -scores, drop_intermediate=False)
        values = {"auroc": auc(passed_outliers, passed), "fpr95": passed_outliers[passed >= 0.95][0]}
        return {name: torch.tensor(value, dtype=torch.float64) for name, value in values.items()}
