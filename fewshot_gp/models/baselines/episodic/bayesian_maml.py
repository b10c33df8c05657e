"""Bayesian MAML: Yoon et al., "Bayesian Model-Agnostic Meta-Learning" (2018)."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fewshot_gp.models.baselines.episodic.inner_loop import Adapting, InnerKeys, Weights, support_loss, with_one

_COLUMNS = 5


@dataclass
class ParticleKeys(InnerKeys):
    """Linear heads on one backbone, which Stein variational gradient descent moves towards a task's posterior.

    Args:
        particles: How many heads.
        precision: Of the Gaussian prior on their weights.
    """

    particles: int = 10
    precision: float = 0.1


def stein_direction(particles: Tensor, gradients: Tensor) -> Tensor:
    """`Σ_j k(θ_j, θ_i) g_j − ∇_j k(θ_j, θ_i)` for particles [..., P, K] and a loss's gradients `g` at them.

    `k = exp(−‖θ − θ'‖² / h)`, where `h` is the median squared distance over `log(P + 1)`.
    """
    centred = particles - particles.mean(-2, keepdim=True)
    norms = centred.square().sum(-1, keepdim=True)
    squares = (norms + norms.mT - 2 * centred @ centred.mT).clamp_min(0)
    median = squares.detach().flatten(-2).quantile(0.5, -1)[..., None, None]
    width = median.clamp_min(1e-8) / math.log(particles.shape[-2] + 1)
    kernel = (-squares / width).exp()
    return kernel @ gradients - 2 / width * (kernel.sum(-1, keepdim=True) * centred - kernel @ centred)


class BayesianMAML(Adapting[ParticleKeys]):
    """Scores are the logarithms of the heads' mean probabilities. Past five ways, their starting columns repeat."""

    name, keys_class = "bayesian_maml", ParticleKeys

    def build(self) -> None:
        self.particles = nn.Parameter(torch.randn(self.keys.particles, self.width + 1, _COLUMNS) / self.width**0.5 / 4)

    def adapted(self, support: Tensor, labels: Tensor, ways: int) -> Callable[[Tensor], Tensor]:
        centre = support.mean(1, keepdim=True)  # Features share a large mean, which would make the steps swing.
        heads = self._move(self._start(len(support), ways), support - centre, labels)

        def classify(query: Tensor) -> Tensor:
            logits = with_one(query - centre)[:, None] @ heads
            return logits.log_softmax(-1).logsumexp(1) - math.log(self.keys.particles)

        return classify

    def _start(self, episodes: int, ways: int) -> Tensor:
        """[B, P, D + 1, C]."""
        return self.particles.repeat(episodes, 1, 1, math.ceil(ways / _COLUMNS))[..., :ways]

    def _move(self, heads: Tensor, features: Tensor, labels: Tensor) -> Tensor:
        rows, count = with_one(features)[:, None], labels.shape[1]

        def loss(weights: Weights) -> Tensor:
            prior = self.keys.precision / 2 * weights[0].square().sum()
            return count * support_loss(rows @ weights[0], labels[:, None]) + prior

        def direction(weights: Weights, gradients: Weights) -> Weights:
            return [stein_direction(weights[0].flatten(2), gradients[0].flatten(2)).view_as(heads)]

        return self.descend([heads], loss, direction, pace=1 / count)[0]
