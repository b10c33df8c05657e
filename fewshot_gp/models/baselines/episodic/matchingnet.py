"""MatchingNet: Vinyals et al., "Matching Networks for One Shot Learning" (2016)."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fewshot_gp.gp.kernels import unit
from fewshot_gp.models.baselines.episodic.base import EpisodicBaseline, Keys
from fewshot_gp.records import Tasks

_READS = 5


@dataclass
class MatchingKeys(Keys):
    """Attention over the support images.

    Args:
        scale: What the cosines are multiplied by.
        full_context: Whether LSTMs embed each image again, given the support set.
    """

    scale: float = 20.0
    full_context: bool = False


class MatchingNet(EpisodicBaseline[MatchingKeys]):
    """Scores are `log Σ_{i in c} softmax_i(s · cos(x, x_i))`."""

    name, keys_class = "matchingnet", MatchingKeys

    def build(self) -> None:
        if self.keys.full_context:
            self.context = nn.LSTM(self.width, self.width, batch_first=True, bidirectional=True)
            self.reader = nn.LSTMCell(2 * self.width, self.width)

    def scores(self, tasks: Tasks) -> Tensor:
        support, query = self._in_context(tasks) if self.keys.full_context else (tasks.support, tasks.query)
        attention = (self.keys.scale * unit(query) @ unit(support).mT).log_softmax(-1)
        return (attention[:, :, None] + tasks.support_targets().log()[:, None]).logsumexp(-1)

    def _in_context(self, tasks: Tasks) -> tuple[Tensor, Tensor]:
        """The support plus a two-way LSTM's pass over it; each query after some attentive reads of that."""
        support = tasks.support + self.context(tasks.support)[0].unflatten(-1, (2, -1)).sum(-2)
        query, cell = tasks.query, torch.zeros_like(tasks.query).flatten(0, 1)
        for _ in range(_READS):
            read = (query @ support.mT).softmax(-1) @ support
            hidden, cell = self.reader(torch.cat([tasks.query, read], -1).flatten(0, 1), (query.flatten(0, 1), cell))
            query = tasks.query + hidden.view_as(query)
        return support, query
