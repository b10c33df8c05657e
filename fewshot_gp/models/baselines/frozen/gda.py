"""GDA: Wang et al., "A Hard-to-Beat Baseline for Training-free CLIP-based Adaptation" (ICLR 2024)."""

from dataclasses import dataclass

import torch

from fewshot_gp.gp.linear_algebra import NO_SCATTER, class_means
from fewshot_gp.models.baselines.frozen.base import FrozenBaseline, Problem
from fewshot_gp.models.baselines.frozen.scores import LinearPredictor, joined
from fewshot_gp.records import Examples


def fit_gda(train: Examples, ridge: float) -> LinearPredictor:
    """Scores `xᵀ Σ⁻¹ μ_c − ½ μ_cᵀ Σ⁻¹ μ_c`, with `Σ = (S + ridge · tr(S)/N · I) / max(N − C, D)`.

    `S` is the within-class scatter, and classes are equally likely. Without any scatter, as at 1 shot, `Σ = I`: the
    nearest class mean. The scores' scale swings with N, so the temperature starts at the class means' spread under `Σ`.
    """
    rows = joined(train.features)
    means = class_means(rows, train.labels, train.classes)
    residuals = rows - means[train.labels]
    spread, weight = residuals.square().sum() / len(rows), means.mT
    if spread > NO_SCATTER:
        scatter = residuals.mT @ residuals
        scatter.diagonal().add_(ridge * spread)
        covariance = scatter / max(len(rows) - train.classes, rows.shape[1])
        weight = torch.cholesky_solve(weight, torch.linalg.cholesky(covariance))
    apart = ((means - means.mean(0)).mT * weight).sum(0).mean().clamp_min(NO_SCATTER)
    return LinearPredictor(weight, -0.5 * (means.mT * weight).sum(0), temperature=float(apart) / 10)


@dataclass
class GDA(FrozenBaseline[LinearPredictor]):
    """Gaussian discriminant analysis with one shared covariance, on the encoders' joined unit features.

    Args:
        ridge: What is added to the scatter's diagonal, in units of its trace over the number of rows.
    """

    name = "gda"

    ridge: float = 1.0

    def start(self, problem: Problem, setting: None) -> LinearPredictor:
        return fit_gda(problem.train, self.ridge)
