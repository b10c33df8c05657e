"""RelationNet: Sung et al., "Learning to Compare: Relation Network for Few-Shot Learning" (2018)."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss, one_hot

from fewshot_gp.models.baselines.episodic.base import EpisodicBaseline, Keys
from fewshot_gp.records import Tasks

_CHANNELS = 64
_PAIRS_AT_ONCE = 4096


@dataclass
class RelationKeys(Keys):
    """A learnt comparison of a query with each class.

    Args:
        loss: The paper's `squared` error of sigmoids, or the cross-entropy of a `softmax`.
    """

    loss: Literal["squared", "softmax"] = "squared"


class RelationNet(EpisodicBaseline[RelationKeys]):
    """Two convolution blocks and two layers score a class's mean feature map, stacked on the query's.

    Conv4 and Conv6 give maps. Other backbones' features count as a map of one pixel.
    """

    name, keys_class = "relationnet", RelationKeys

    def build(self) -> None:
        self.side = math.isqrt(self.width // _CHANNELS) if self.backbone_name in ("conv4", "conv6") else 1
        layers: list[nn.Module] = []
        for channels in (2 * self.width // self.side**2, _CHANNELS):
            convolution = nn.Conv2d(channels, _CHANNELS, 3 if self.side > 1 else 1, padding="same", bias=False)
            layers += [convolution, nn.BatchNorm2d(_CHANNELS), nn.ReLU()]
        layers += [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(_CHANNELS, _CHANNELS), nn.ReLU()]
        self.relation = nn.Sequential(*layers, nn.Linear(_CHANNELS, 1))

    def scores(self, tasks: Tasks) -> Tensor:
        means = tasks.class_means()[:, None]

        def relate(query: Tensor) -> Tensor:
            pairs = torch.cat(torch.broadcast_tensors(means, query[:, :, None]), -1)
            return self.relation(pairs.flatten(0, 2).unflatten(1, (-1, self.side, self.side))).view(pairs.shape[:3])

        queries = tasks.query.shape[1] if self.training else max(1, _PAIRS_AT_ONCE // (len(means) * tasks.ways))
        return torch.cat([relate(part) for part in tasks.query.split(queries, 1)], 1)

    def loss(self, tasks: Tasks, query_labels: Tensor) -> Tensor:
        if self.keys.loss == "softmax":
            return super().loss(tasks, query_labels)
        return mse_loss(self.scores(tasks).sigmoid(), one_hot(query_labels, tasks.ways).to(tasks.query.dtype))
