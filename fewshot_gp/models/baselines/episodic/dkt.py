"""DKT: Patacchiola et al., "Bayesian Meta-Learning for the Few-Shot Setting via Deep Kernels" (2020)."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot

from fewshot_gp.gp.linear_algebra import factor, whiten
from fewshot_gp.models.baselines.episodic.deep_kernel import DeepKernelBaseline, KernelKeys
from fewshot_gp.models.episodic import Outputs
from fewshot_gp.records import Tasks


@dataclass
class DKTKeys(KernelKeys):
    """Exact GP regression on labels of ±1, one class against the rest.

    Args:
        noise: The labels' variance.
    """

    noise: float = 0.1


class DKT(DeepKernelBaseline[DKTKeys]):
    """Scores are `a + k*ᵀ A⁻¹ (y − a)`, with `A = K + σ²I` and a learnt `a`. Raw probabilities are their sigmoids."""

    name, keys_class = "dkt", DKTKeys

    def build(self) -> None:
        super().build()
        self.mean = nn.Parameter(torch.zeros(()))

    def condition(self, kernel: Tensor, tasks: Tasks) -> Callable[[Tensor, Tensor], Outputs]:
        lower, residuals = self._solve(kernel, tasks.support_labels, tasks.ways)

        def predict(cross: Tensor, prior_variance: Tensor) -> Outputs:
            half = whiten(lower, cross)
            mean = self.mean + half.mT @ residuals
            return mean, mean.sigmoid(), (prior_variance - half.square().sum(-2)).clamp_min(0)

        return predict

    def loss(self, tasks: Tasks, query_labels: Tensor) -> Tensor:
        """The negative log marginal likelihood of support and query together, for each image and class."""
        features, labels = tasks.joined(query_labels)
        lower, residuals = self._solve(self.gram(features), labels, tasks.ways)
        return (residuals.square().mean() + math.log(2 * math.pi)) / 2 + lower.diagonal(0, -2, -1).log().mean()

    def bytes_needed(self, support_rows: int, ways: int) -> int:
        return 4 * 4 * support_rows**2

    def _solve(self, kernel: Tensor, labels: Tensor, ways: int) -> tuple[Tensor, Tensor]:
        """`L` with `L Lᵀ = A`, and `L⁻¹ (y − a)` [B, N, C]."""
        lower = factor(kernel, self.keys.noise)
        return lower, whiten(lower, 2 * one_hot(labels, ways).to(kernel.dtype) - 1 - self.mean)
