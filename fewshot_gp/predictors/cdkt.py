"""CDKT's deep kernel, and its predictions."""

from typing import Any

import torch
from torch import Tensor, nn

from fewshot_gp.gp import mean_field
from fewshot_gp.gp.kernels import cosine
from fewshot_gp.gp.logistic_softmax import predictive_probabilities
from fewshot_gp.images import ImageFormat
from fewshot_gp.predictors.episodic import EpisodicPredictor, Tasks


class CDKTPredictor(EpisodicPredictor):
    """One latent GP a class, `f_c ~ GP(a, s · cos(g(x), g(x')))`, under the logistic-softmax likelihood.

    Classes are exchangeable and share `s`, so one model serves any number of ways.
    """

    kind = "cdkt"

    def __init__(
        self, backbone: str, image_format: ImageFormat, temperature: float, prior_mean: float, sweeps: int, samples: int
    ) -> None:
        super().__init__(backbone, image_format)
        self.temperature, self.prior_mean, self.sweeps, self.samples = temperature, prior_mean, sweeps, samples
        self.raw_scale = nn.Parameter(torch.zeros(()))  # s = softplus(0) = 0.69

    def settings(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in ("temperature", "prior_mean", "sweeps", "samples")}

    @property
    def scale(self) -> Tensor:
        return nn.functional.softplus(self.raw_scale)

    def kernel(self, x: Tensor, y: Tensor) -> Tensor:
        """Features [B, N, D] and [B, M, D] to [B, N, M]."""
        return self.scale * cosine(x, y)

    def latents(self, tasks: Tasks) -> tuple[Tensor, Tensor]:
        """The queries' posterior mean and variance, each [B, M, C]."""
        kernel = self.kernel(tasks.support, tasks.support)
        posterior = mean_field.infer(kernel, tasks.support_targets(), self.temperature, self.prior_mean, self.sweeps)
        return posterior.predict(self.kernel(tasks.support, tasks.query), self.scale.expand(tasks.query.shape[:-1]))

    def scores(self, tasks: Tasks) -> Tensor:
        return self.latents(tasks)[0]

    def raw_outputs(self, tasks: Tasks) -> tuple[Tensor, Tensor, Tensor]:
        mean, variance = self.latents(tasks)
        return mean, predictive_probabilities(mean, variance, self.temperature, self.samples), variance.mean(-1)
