"""Tip-Adapter: Zhang et al., "Tip-Adapter: Training-free Adaption of CLIP for Few-shot Classification" (2022)."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

from torch import Tensor

from fewshot_gp.errors import FewShotError
from fewshot_gp.gp.kernels import unit
from fewshot_gp.models.baselines.frozen.base import FrozenBaseline, Problem, zero_shot_logits
from fewshot_gp.models.baselines.frozen.scores import ScorePredictor
from fewshot_gp.records import Examples, Features

ALPHAS = (1.0, 0.1, 0.3, 0.6, 2.0, 3.0, 5.0, 10.0, 20.0, 50.0, 150.0, 500.0)
BETAS = (5.5, 0.5, 1.0, 2.0, 3.5, 8.0, 12.0, 20.0)


def usual_epochs(train: Examples) -> int:
    """The published 20, or as many more as make 100 steps: a small set has one batch an epoch."""
    return max(20, math.ceil(100 / math.ceil(len(train.labels) / FrozenBaseline.rows_a_step)))


def cache_logits(rows: Tensor, keys: Tensor, values: Tensor, beta: float) -> Tensor:
    """`exp(−β (1 − z Kᵀ)) Y` for the unit rows `z` of `rows` [M, D], keys [N, D] and one-hot values [N, C]."""
    return (beta * (unit(rows) @ keys.mT - 1)).exp() @ values


@dataclass
class Cache(ScorePredictor):
    """The zero-shot logits plus `α` times `cache_logits`."""

    kind = "cache"

    keys: Tensor
    values: Tensor
    alpha: float
    beta: float

    def scores(self, features: Features) -> Tensor:
        cached = cache_logits(features.encoded[0], self.keys, self.values, self.beta)
        return zero_shot_logits(features) + self.alpha * cached


@dataclass
class TipAdapter(FrozenBaseline[Cache]):
    """Zero-shot CLIP plus a cache of the training images' features. Nothing is trained.

    Args:
        alphas: The cache's weights to choose from.
        betas: Its inverse temperatures to choose from.
    """

    name, needs, clip_alone = "tip_adapter", "scores", True

    # Untrained keys need sharper votes than trained ones. The published searches go up to a β of 50.
    alphas: tuple[float, ...] = (*ALPHAS, 1.5, 4.0, 7.0, 14.0, 27.0, 37.0, 80.0)
    betas: tuple[float, ...] = (*BETAS, 16.0, 25.0, 30.0, 36.0, 43.0, 50.0, 60.0)

    def start(self, problem: Problem, setting: Any) -> Cache:
        rows, *others = problem.train.features.encoded
        if others:
            raise FewShotError(f"{self.name} takes CLIP's features alone. Name them with --data.encoders.")
        return Cache(unit(rows), problem.train.one_hot(), self.alphas[0], self.betas[0])

    def variants(self, model: Cache) -> list[Cache]:
        return [replace(model, alpha=alpha, beta=beta) for beta in self.betas for alpha in self.alphas]

    def variant_scores(self, variants: Sequence[Cache], features: Features) -> Iterator[Tensor]:
        """The cosines are taken once, and the cache's votes once for each `β`."""
        features = features.to(variants[0].keys.dtype)
        gaps, zero_shot = unit(features.encoded[0]) @ variants[0].keys.mT - 1, zero_shot_logits(features)
        for beta, group in groupby(variants, lambda variant: variant.beta):
            cached = (beta * gaps).exp_() @ variants[0].values
            yield from (zero_shot + variant.alpha * cached for variant in group)
