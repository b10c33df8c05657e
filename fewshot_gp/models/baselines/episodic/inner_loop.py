"""Gradient steps inside an episode, for the baselines that adapt to a support set."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn.functional import pad

from fewshot_gp.models.baselines.episodic.base import EpisodicBaseline, Keys
from fewshot_gp.models.episodic import Outputs
from fewshot_gp.records import Tasks

Weights = Sequence[Tensor]


@dataclass
class InnerKeys(Keys):
    """Adapting to a support set.

    Args:
        inner_steps: Gradient steps on the support set.
        inner_lr: Their size. By default 16 over the number of features, since a head's step grows with that.
    """

    inner_steps: int = 5
    inner_lr: float | None = None


K = TypeVar("K", bound=InnerKeys)


def with_one(features: Tensor) -> Tensor:
    """[..., D] to [..., D + 1], so that a head's last column is its bias."""
    return pad(features, (0, 1), value=1.0)


def support_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """The mean cross-entropy of each problem's S rows, summed over problems. Logits [..., S, C], labels [..., S]."""
    chosen = logits.log_softmax(-1).gather(-1, labels.expand(logits.shape[:-1])[..., None])
    return -chosen.sum() / labels.shape[-1]


class Adapting(EpisodicBaseline[K]):
    """Classifies with weights that it has adapted to the support set, in testing too."""

    @abstractmethod
    def adapted(self, support: Tensor, labels: Tensor, ways: int) -> Callable[[Tensor], Tensor]:
        """From support sets [B, S, D] with labels [B, S]: what takes queries [B, M, D] to scores [B, M, C]."""

    def scores(self, tasks: Tasks) -> Tensor:
        return self.given(tasks)(tasks.query)[0]

    def given(self, tasks: Tasks) -> Callable[[Tensor], Outputs]:
        learning = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(learning):  # Autograd refuses a test's own tensors.
            classify = self.adapted(tasks.support.clone(), tasks.support_labels.clone(), tasks.ways)
        return lambda query: (scores := classify(query), scores.softmax(-1), None)

    def descend(
        self,
        start: Weights,
        loss: Callable[[Weights], Tensor],
        direction: Callable[[Weights, Weights], Weights] = lambda weights, gradients: gradients,
        pace: float = 1.0,
        second_order: bool = True,
    ) -> Weights:
        """Steps of `θ ← θ − pace · lr · direction(θ, ∇loss(θ))`. Gradients, if they are on, pass through them all."""
        learning, weights = torch.is_grad_enabled(), start
        rate = pace * (self.keys.inner_lr or 16 / self.head_width())
        for _ in range(self.keys.inner_steps):
            with torch.enable_grad():
                weights = [x if learning and x.requires_grad else x.detach().requires_grad_() for x in weights]
                gradients = torch.autograd.grad(loss(weights), weights, create_graph=learning and second_order)
            weights = [x - rate * step for x, step in zip(weights, direction(weights, gradients), strict=True)]
        return weights

    def head_width(self) -> int:
        """How many features the adapted head takes."""
        return self.width
