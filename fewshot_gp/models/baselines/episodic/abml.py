"""ABML: Ravi and Beatson, "Amortized Bayesian Meta-Learning" (2019)."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from fewshot_gp.models.baselines.episodic.inner_loop import Weights, support_loss
from fewshot_gp.models.baselines.episodic.maml import MAML, MAMLKeys
from fewshot_gp.models.baselines.episodic.polya_gamma import draw_normal
from fewshot_gp.records import Tasks


@dataclass
class ABMLKeys(MAMLKeys):
    """A Gaussian prior on every weight, from which a few steps on the ELBO give a task's posterior.

    Args:
        spread: Where the prior's standard deviations start.
        kl_weight: Of the KL divergence from the prior, against one image's log-likelihood.
        samples: Networks whose probabilities are averaged in testing. Each gradient draws one.
    """

    spread: float = 0.01
    kl_weight: float = 1e-4
    samples: int = 2


def kl_divergence(mean: Tensor, log_std: Tensor, prior_mean: Tensor, prior_log_std: Tensor) -> Tensor:
    """`KL(N(μ, σ²) ‖ N(μ₀, σ₀²))` of independent weights, summed."""
    log_ratio, gap = log_std - prior_log_std, (mean - prior_mean) * (-prior_log_std).exp()
    return (((2 * log_ratio).exp() + gap.square() - 1) / 2 - log_ratio).sum()


class ABML(MAML):
    """MAML's steps move the means and the log standard deviations of all the weights, as two flat vectors."""

    name, keys_class = "abml", ABMLKeys
    keys: ABMLKeys

    def build(self) -> None:
        super().build()
        start, count = math.log(self.keys.spread), sum(x.numel() for x in self.backbone.parameters())
        self.log_std = nn.Parameter(torch.full((count,), start))
        self.head_log_std = nn.Parameter(torch.full((self._features + 1,), start))  # Classes share it.

    def loss(self, tasks: Tasks, query_labels: Tensor) -> Tensor:
        """The negative ELBO of support and query together, under the support's posterior, for each image."""
        support, labels = tasks.support[0], torch.cat([tasks.support_labels[0], query_labels[0]])
        draw, divergence = self._posterior(support, tasks.support_labels[0], tasks.ways)
        return cross_entropy(self._logits(draw(), support, tasks.query[0]), labels) + divergence / len(labels)

    def _adapted_to(self, support: Tensor, labels: Tensor, ways: int) -> Callable[[Tensor], Tensor]:
        draw, _ = self._posterior(support, labels, ways)
        networks = [draw() for _ in range(self.keys.samples)]

        def classify(query: Tensor) -> Tensor:
            logits = torch.stack([self._logits(weights, support, query)[len(support) :] for weights in networks])
            return logits.log_softmax(-1).logsumexp(0) - math.log(len(networks))

        return classify

    def _posterior(self, support: Tensor, labels: Tensor, ways: int) -> tuple[Callable[[], Weights], Tensor]:
        """What draws a network from it, and its weighted divergence from the prior."""
        start, random = self._start(ways), self.random()
        log_std = torch.cat([self.log_std, self.head_log_std.repeat_interleave(ways)])
        prior = torch.cat([x.flatten() for x in start]), log_std

        def draw(mean: Tensor, log_std: Tensor) -> Weights:
            parts = (mean + log_std.exp() * draw_normal(mean, random)).split([x.numel() for x in start])
            return [part.view(x.shape) for part, x in zip(parts, start, strict=True)]

        def divergence(q: Weights) -> Tensor:
            return self.keys.kl_weight * kl_divergence(q[0], q[1], *prior)

        def loss(q: Weights) -> Tensor:
            return support_loss(self._logits(draw(*q), support), labels) + divergence(q) / len(labels)

        # Copies, or the steps would differentiate the prior too.
        q = self.descend([x.clone() for x in prior], loss, second_order=self.keys.second_order)
        return lambda: draw(*q), divergence(q)
