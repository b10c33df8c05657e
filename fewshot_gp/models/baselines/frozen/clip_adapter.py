"""CLIP-Adapter: Gao et al., "CLIP-Adapter: Better Vision-Language Models with Feature Adapters" (2021)."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.optim import SGD

from fewshot_gp.errors import FewShotError
from fewshot_gp.gp.kernels import unit
from fewshot_gp.models.baselines.frozen.base import CLIP_SCALE, FrozenBaseline, Problem
from fewshot_gp.models.baselines.frozen.scores import ScorePredictor
from fewshot_gp.records import Examples, Features


@dataclass
class Adapter(ScorePredictor):
    """100 times the cosines of `r · relu(relu(x A) B) + (1 − r) x` and `text` [C, D], with `A` [D, D/4]."""

    kind = "adapter"

    down: Tensor
    up: Tensor
    text: Tensor
    ratio: float

    def scores(self, features: Features) -> Tensor:
        x = features.encoded[0]
        return CLIP_SCALE * unit(torch.lerp(x, ((x @ self.down).relu() @ self.up).relu(), self.ratio)) @ self.text.mT


@dataclass
class CLIPAdapter(FrozenBaseline[Adapter]):
    """A small residual network on CLIP's image features, before the zero-shot classifier.

    Args:
        ratios: The network's shares of the features to choose from.
        lrs: SGD's learning rates to choose from.
        epochs: Of batches of 32 images.
    """

    name, needs, clip_alone, rows_a_step, warms_up = "clip_adapter", "text", True, 32, True

    ratios: tuple[float, ...] = (0.2, 0.5, 0.8)
    lrs: tuple[float, ...] = (2e-3, 2e-2)
    epochs: int = 200

    def settings(self) -> Sequence[tuple[float, float]]:
        if max(self.ratios) > 1:
            raise FewShotError(f"model.ratios must be at most 1, but one is {max(self.ratios)}.")
        return [(ratio, lr) for lr in self.lrs for ratio in self.ratios]

    def start(self, problem: Problem, setting: tuple[float, float]) -> Adapter:
        assert problem.text is not None
        rows = problem.train.features.encoded[0]
        wide, narrow = rows.shape[1], max(1, rows.shape[1] // 4)
        down, up = (
            (2 * torch.rand(inputs, outputs, generator=problem.random) - 1).to(rows) / inputs**0.5
            for inputs, outputs in ((wide, narrow), (narrow, wide))
        )
        return Adapter(down, up, problem.text.embeddings.to(rows), setting[0])

    def count_epochs(self, train: Examples) -> int:
        return self.epochs

    def optimizer(self, model: Adapter, setting: tuple[float, float]) -> SGD:
        return SGD([model.down.requires_grad_(), model.up.requires_grad_()], setting[1], 0.9, weight_decay=5e-4)
