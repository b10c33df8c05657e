"""GDA: Wang et al., "A Hard-to-Beat Baseline for Training-free CLIP-based Adaptation" (ICLR 2024)."""

from dataclasses import dataclass

import torch
from typing_extensions import override

from fewshot_gp.gp.linear_algebra import NO_SCATTER, class_means
from fewshot_gp.models.baselines.frozen.base import FrozenBaseline, Problem
from fewshot_gp.models.baselines.frozen.scores import LinearPredictor, joined
from fewshot_gp.records import Examples


def fit_gda(train: Examples, ridge: float) -> LinearPredictor:
    """Fit Gaussian discriminant analysis, with one covariance for all classes and equally likely classes.

    Class `c`, with the mean `μ_c`, scores `xᵀ Σ⁻¹ μ_c − ½ μ_cᵀ Σ⁻¹ μ_c`. For N examples of C classes with D features,
    `Σ = (S + ridge · tr(S)/N · I) / max(N − C, D)`, where `S` is the within-class scatter matrix. If there is no
    scatter, as with one example a class, then `Σ = I` and the nearest class mean wins.

    Args:
        train: The training examples. Each encoder's features are scaled to length 1, and then concatenated. If the
            examples have random crops, each crop counts as an example, so that there is a scatter even at one shot.
        ridge: What is added to the diagonal of `S`, in units of `tr(S)/N`.

    Returns:
        The classifier. The scale of its scores varies greatly with N, so its temperature starts at a tenth of the class
        means' average squared Mahalanobis distance from their centre.
    """
    train = train.with_every_crop()
    rows = joined(train.features)
    means = class_means(rows, train.labels, train.classes)
    residuals = rows - means[train.labels]
    spread = residuals.square().sum() / len(rows)
    weight = means.mT
    if spread > NO_SCATTER:
        scatter = residuals.mT @ residuals
        scatter.diagonal().add_(ridge * spread)
        covariance = scatter / max(len(rows) - train.classes, rows.shape[1])
        weight = torch.cholesky_solve(weight, torch.linalg.cholesky(covariance))
    separation = ((means - means.mean(0)).mT * weight).sum(0).mean().clamp_min(NO_SCATTER)
    bias = -0.5 * (means.mT * weight).sum(0)
    return LinearPredictor(weight, bias, temperature=float(separation) / 10)


@dataclass
class GDA(FrozenBaseline[LinearPredictor]):
    """Gaussian discriminant analysis models each class's features as a Gaussian, with one covariance for all classes.

    It uses all the encoders' features, each scaled to length 1. See Wang et al. (2024).

    Args:
        ridge: What is added to the diagonal of the within-class scatter matrix, in units of an image's mean squared
            distance from its class mean.
    """

    name = "gda"

    ridge: float = 1.0

    @override
    def start(self, problem: Problem, setting: None) -> LinearPredictor:
        return fit_gda(problem.train, self.ridge)
