"""CDKT: Ke, Cao, Ling and Zhou, "Revisiting Logistic-softmax Likelihood in Bayesian Meta-learning" (2023)."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from fewshot_gp.data.episodic.augmentation import AugmentationName
from fewshot_gp.encoders.backbones import InputFormat
from fewshot_gp.methods.episodic import EpisodicMethod
from fewshot_gp.models.cdkt import mean_field
from fewshot_gp.models.cdkt.likelihood import expected_log_likelihood, log_predictive_probabilities
from fewshot_gp.models.cdkt.predictor import SHARED_KEYS, CDKTPredictor
from fewshot_gp.models.cdkt.recipes import Average, Bound, Objective, settle
from fewshot_gp.models.ensemble.recipes import RecipeName
from fewshot_gp.records import Tasks


class CDKT(EpisodicMethod[CDKTPredictor]):
    """A deep-kernel GP, with mean-field inference inside each episode and gradient steps across episodes.

    Args:
        recipe: `default`, or the published `paper`. It decides each key below that is null.
        objective: `ml` bounds the evidence of support and query together. `pl` predicts the query from the support.
        ml_bound: ML only: the `augmented` model's closed form, or the tighter, sampled `gaussian` one.
        pl_average: PL only: average the draws' `probabilities`, or their `logs`.
        kernel: The base kernel: cosine, linear, rbf, matern or polynomial.
        temperature: τ of the logistic-softmax likelihood.
        prior_mean: The latent functions' constant prior mean, or where it starts.
        learn_prior_mean: Whether it is learnt.
        batch_norm: Whether the features are batch-normalised.
        balance_classes: Whether each class of a support set counts the same, however many images it has.
        train_sweeps: Mean-field sweeps in a training episode.
        test_sweeps: Mean-field sweeps in a validation or test episode.
        samples: Quasi-random draws behind each average of the likelihood.
        lr: Adam's learning rate for the network: 1e-3; 1e-4 for pre-trained weights; 1e-5 for a head.
        kernel_lr: Adam's learning rate for the kernel and the prior mean.
        weight_decay: AdamW's, on matrices and filters.
        average_steps: The most steps that the tested weights are averaged over. 0 tests the last step's own.
    """

    name = "cdkt"

    def __init__(
        self,
        backbone: str = "conv4",
        recipe: RecipeName = "default",
        objective: Objective | None = None,
        ml_bound: Bound | None = None,
        pl_average: Average | None = None,
        kernel: str | None = None,
        temperature: float | None = None,
        prior_mean: float | None = None,
        learn_prior_mean: bool | None = None,
        batch_norm: bool | None = None,
        balance_classes: bool | None = None,
        train_sweeps: int | None = None,
        test_sweeps: int | None = None,
        samples: int | None = None,
        lr: float | None = None,
        kernel_lr: float | None = None,
        weight_decay: float | None = None,
        average_steps: int | None = None,
    ) -> None:
        settings = settle(
            recipe,
            objective=objective,
            ml_bound=ml_bound,
            pl_average=pl_average,
            kernel=kernel,
            temperature=temperature,
            prior_mean=prior_mean,
            learn_prior_mean=learn_prior_mean,
            batch_norm=batch_norm,
            balance_classes=balance_classes,
            train_sweeps=train_sweeps,
            test_sweeps=test_sweeps,
            samples=samples,
            lr=lr,
            kernel_lr=kernel_lr,
            weight_decay=weight_decay,
            average_steps=average_steps,
        )
        super().__init__(backbone, settings.lr, settings.weight_decay, settings.average_steps)
        self.recipe, self.settings = recipe, settings

    def augmentation(self, drawings: bool) -> AugmentationName:
        if self.recipe == "paper":
            return "none" if drawings else "paper"
        return super().augmentation(drawings)

    def build_predictor(self, inputs: InputFormat) -> CDKTPredictor:
        shared = {key: getattr(self.settings, key) for key in SHARED_KEYS}
        return CDKTPredictor(self.backbone, inputs, sweeps=self.settings.test_sweeps, **shared)

    def parameter_groups(self) -> list[dict[str, Any]]:
        own, groups = self.predictor.gp_parameters(), super().parameter_groups()
        for group in groups:
            group["params"] = [parameter for parameter in group["params"] if parameter not in set(own)]
        return [*groups, {"params": own, "lr": self.settings.kernel_lr}]

    @torch.no_grad()
    def kernel_matrices(self) -> list[tuple[str, Tensor]]:
        features = self.first_test_episode()
        gp = self.tested.to(features.device)
        return [(self.backbone, gp.scale * gp.base.gram(features))]

    def loss(self, tasks: Tasks, query_labels: Tensor) -> Tensor:
        objective = self._predictive if self.settings.objective == "pl" else self._marginal
        return -objective(tasks, query_labels).mean()

    def _marginal(self, tasks: Tasks, query_labels: Tensor) -> Tensor:
        """`ELBO / N` of the N support and query points together, [B]."""
        gp, (features, labels) = self.predictor, tasks.joined(query_labels)
        kernel = gp.scale * gp.base.gram(features)
        targets = one_hot(labels, tasks.ways).mT.to(kernel.dtype)
        posterior = mean_field.infer(kernel, targets, gp.temperature, gp.mean, self.settings.train_sweeps)
        if self.settings.ml_bound == "augmented":
            return mean_field.elbo(posterior, targets, gp.temperature) / labels.shape[1]
        fit = expected_log_likelihood(posterior.mean.mT, posterior.variance.mT, gp.temperature, gp.samples)
        return ((fit * targets.mT).sum((1, 2)) - posterior.kl_divergence()) / labels.shape[1]

    def _predictive(self, tasks: Tasks, query_labels: Tensor) -> Tensor:
        """`log E p(y | f)` or `E log p(y | f)` of each query given the support, [B, M]."""
        gp = self.predictor
        average = expected_log_likelihood if self.settings.pl_average == "logs" else log_predictive_probabilities
        logs = average(*gp.latents(tasks, self.settings.train_sweeps), gp.temperature, gp.samples)
        return (logs * one_hot(query_labels, tasks.ways)).sum(-1)
