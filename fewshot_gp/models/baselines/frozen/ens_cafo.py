"""Ens-CaFo: Miao et al.'s form of Zhang et al., "Prompt, Generate, then Cache" (2023), for any encoders."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import torch
from torch import Tensor
from torch.optim import AdamW

from fewshot_gp.gp.kernels import unit
from fewshot_gp.models.baselines.frozen.base import FrozenBaseline, Problem, zero_shot_logits
from fewshot_gp.models.baselines.frozen.scores import ScorePredictor
from fewshot_gp.models.baselines.frozen.tip_adapter import ALPHAS, BETAS, cache_logits, usual_epochs
from fewshot_gp.records import Examples, Features


def _standard(logits: Tensor) -> Tensor:
    return (logits - logits.mean(-1, keepdim=True)) * (logits.var(-1, keepdim=True) + 1e-20).rsqrt()


@dataclass
class Caches(ScorePredictor):
    """`z + α Σ_e softmax_e(ĉ_e · ẑ) ĉ_e` of the zero-shot logits `z` and each cache's `c_e`; a hat is a z-score."""

    kind = "caches"

    keys: list[Tensor]
    values: Tensor
    alpha: float = 0.6
    beta: float = 1.0

    def scores(self, features: Features) -> Tensor:
        return zero_shot_logits(features) + self.alpha * self.votes(features)

    def votes(self, features: Features) -> Tensor:
        """The sum that `α` multiplies, [M, C]."""
        zero_shot, pairs = zero_shot_logits(features), zip(features.encoded, self.keys, strict=True)
        cached = _standard(torch.stack([cache_logits(x, keys, self.values, self.beta) for x, keys in pairs]))
        weights = (cached * _standard(zero_shot)).sum(-1, keepdim=True).softmax(0)
        return (weights * cached).sum(0)


@dataclass
class EnsCaFo(FrozenBaseline[Caches]):
    """One cache with trained keys an encoder, each weighted by how far it agrees with zero-shot CLIP.

    Args:
        alphas: The caches' weights to choose from, after training at 0.6.
        betas: Their inverse temperatures to choose from, after training at 1.
        lrs: AdamW's learning rates to choose from.
        epochs: Of batches of 256 images. By default 20, or as many more as make 100 steps.
    """

    name, needs = "ens_cafo", "scores"

    alphas: tuple[float, ...] = ALPHAS
    betas: tuple[float, ...] = BETAS
    lrs: tuple[float, ...] = (1e-3, 1e-4, 1e-2)
    epochs: int | None = None

    def settings(self) -> Sequence[float]:
        return self.lrs

    def start(self, problem: Problem, setting: float) -> Caches:
        return Caches([unit(x) for x in problem.train.features.encoded], problem.train.one_hot())

    def count_epochs(self, train: Examples) -> int:
        return self.epochs or usual_epochs(train)

    def optimizer(self, model: Caches, setting: float) -> AdamW:
        return AdamW([keys.requires_grad_() for keys in model.keys], setting, eps=1e-4)

    def variants(self, model: Caches) -> list[Caches]:
        return [model, *(replace(model, alpha=alpha, beta=beta) for beta in self.betas for alpha in self.alphas)]

    def variant_scores(self, variants: Sequence[Caches], features: Features) -> Iterator[Tensor]:
        features = features.to(variants[0].values.dtype)
        for beta, group in groupby(variants, lambda variant: variant.beta):
            votes = replace(variants[0], beta=beta).votes(features)
            yield from (zero_shot_logits(features) + variant.alpha * votes for variant in group)
