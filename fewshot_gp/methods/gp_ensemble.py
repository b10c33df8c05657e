"""The GP ensemble: Miao et al., "Bayesian Exploration of Pre-trained Models for Low-shot Image Classification"."""

import logging
from typing import cast

import torch
from pytorch_lightning import Trainer
from torch import Tensor

from fewshot_gp.errors import DEPARTURE
from fewshot_gp.methods.data import FewShotData
from fewshot_gp.methods.frozen import FrozenFeatureMethod
from fewshot_gp.models.ensemble.paper import Kernel, Lengths, Mean, Objective
from fewshot_gp.models.ensemble.predictor import ExactGPPredictor
from fewshot_gp.models.ensemble.recipes import Recipe, RecipeName
from fewshot_gp.models.memory import ProblemSize
from fewshot_gp.models.predictor import Tuner
from fewshot_gp.records import Examples

log = logging.getLogger(__name__)

_SHOWN = 10  # Classes, and images of each.


class GPEnsemble(FrozenFeatureMethod):
    """Exact GP regression with one kernel an encoder, and the zero-shot classifier in the prior mean.

    Args:
        recipe: `default` needs no validation set and no strong prior. `paper` is the published recipe.
        steps: Tuning steps: by default at most 30 of L-BFGS, or the paper's 100 of Adam.
        lr: Paper only: Adam's learning rate, 0.01.
        mean: Paper only: the prior mean. By default clip if there is a zero-shot classifier, else zero.
        kernel: Paper only: the base kernel, rbf by default.
        lengths: Paper only: one length a feature, which is the default, or one an encoder.
        objective: Paper only: the likelihood. By default predictive, if any row can be held out.
    """

    name = "gp_ensemble"

    def __init__(
        self,
        recipe: RecipeName = "default",
        steps: int | None = None,
        lr: float | None = None,
        mean: Mean | None = None,
        kernel: Kernel | None = None,
        lengths: Lengths | None = None,
        objective: Objective | None = None,
    ) -> None:
        super().__init__()
        self.recipe = Recipe(recipe, steps, lr, mean, kernel, lengths, objective)
        self.uses_validation = self.recipe.uses_validation

    def bytes_needed(self, size: ProblemSize) -> int:
        return self.recipe.bytes_needed(size)

    def build_tuner(self, train: Examples, validation: Examples | None, seed: int) -> Tuner:
        if train.features.prior is None and self.recipe.mean is None:
            log.warning("With no open_clip encoder and no prior scores, the zero-shot prior mean is zero.")
        return self.recipe.tuner(train, validation, seed)

    def connect(self, data: FewShotData, trainer: Trainer | None = None) -> None:
        super().connect(data, trainer)
        if self.recipe.recipe == "paper" and self.data.source.departs_from_paper_prompts:
            log.warning(
                "The prompts are not the paper's sentences, so the figures are not comparable with its own.",
                extra=DEPARTURE,
            )

    def kernel_matrices(self) -> list[tuple[str, Tensor]]:
        labels = self.data.test.labels
        shown = torch.cat([(labels == label).nonzero()[:_SHOWN, 0] for label in labels.unique()[:_SHOWN]])
        parts = cast(ExactGPPredictor, self.predictor).kernel_matrices(self.data.test.features.select(shown))
        return [(encoder.name, part) for encoder, part in zip(self.data.source.encoders, parts, strict=True)]
