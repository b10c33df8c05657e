"""CDKT: Ke, Cao, Ling and Zhou, "Revisiting Logistic-softmax Likelihood in Bayesian Meta-learning" (2023)."""

import torch
from torch import Tensor
from torch.nn.functional import one_hot
from torch.optim import Adam, Optimizer

from fewshot_gp.errors import require_at_least, require_positive
from fewshot_gp.gp import mean_field
from fewshot_gp.images import ImageFormat
from fewshot_gp.methods.episodic import EpisodicMethod
from fewshot_gp.predictors.cdkt import CDKTPredictor
from fewshot_gp.predictors.episodic import Tasks


class CDKT(EpisodicMethod[CDKTPredictor]):
    """A deep-kernel GP, trained on the mean-field evidence lower bound of each episode.

    Args:
        temperature: τ of the logistic-softmax likelihood.
        prior_mean: The latent functions' constant prior mean.
        train_sweeps: Mean-field sweeps in a training episode.
        test_sweeps: Mean-field sweeps in a validation or test episode.
        samples: Quasi-random draws behind each raw probability.
        lr: Adam's learning rate for the backbone.
        kernel_lr: Adam's learning rate for the kernel's scale.
    """

    name = "cdkt"

    def __init__(
        self,
        backbone: str,
        image_format: ImageFormat,
        temperature: float = 0.2,
        prior_mean: float = -2.0,
        train_sweeps: int = 2,
        test_sweeps: int = 30,
        samples: int = 256,
        lr: float = 1e-3,
        kernel_lr: float = 1e-4,
    ) -> None:
        require_positive("model", temperature=temperature)
        require_at_least(1, "model", train_sweeps=train_sweeps, test_sweeps=test_sweeps, samples=samples)
        require_at_least(0, "model", kernel_lr=kernel_lr)
        super().__init__(CDKTPredictor(backbone, image_format, temperature, prior_mean, test_sweeps, samples), lr)
        self.train_sweeps, self.kernel_lr = train_sweeps, kernel_lr

    def loss(self, tasks: Tasks, query_labels: Tensor) -> Tensor:
        """`−ELBO / N` of the N support and query points together."""
        gp = self.predictor
        points = torch.cat([tasks.support, tasks.query], 1)
        targets = one_hot(torch.cat([tasks.support_labels, query_labels], 1), tasks.ways).mT.to(points.dtype)
        posterior = mean_field.infer(
            gp.kernel(points, points), targets, gp.temperature, gp.prior_mean, self.train_sweeps
        )
        return -mean_field.elbo(posterior, targets, gp.temperature).mean() / points.shape[1]

    def configure_optimizers(self) -> Optimizer:
        optimizer = Adam(self.predictor.backbone.parameters(), lr=self.lr)
        optimizer.add_param_group({"params": [self.predictor.raw_scale], "lr": self.kernel_lr})
        return optimizer
