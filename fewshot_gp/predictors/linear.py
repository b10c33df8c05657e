"""A linear classifier of the encoders' joined features."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fewshot_gp.gp.examples import Features
from fewshot_gp.gp.kernels import unit
from fewshot_gp.predictors.scores import ScorePredictor


def joined(features: Features) -> Tensor:
    """Each encoder's unit rows side by side, [M, Σ D_e]."""
    return torch.cat([unit(x) for x in features.encoded], 1)


@dataclass
class LinearPredictor(ScorePredictor):
    """Scores `x · weight + bias` of joined features, with `weight` [D, C]."""

    kind = "linear"

    weight: Tensor
    bias: Tensor

    def scores(self, features: Features) -> Tensor:
        return joined(features) @ self.weight + self.bias
