"""CDKT's model: a network, a kernel on its features, and the predictions that follow from a support set."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import override

from fewshot_gp._util.discovery import find
from fewshot_gp.encoders.backbones import InputFormat
from fewshot_gp.gp.deep_kernels import BASE_KERNELS
from fewshot_gp.models.cdkt import mean_field
from fewshot_gp.models.cdkt.adaptation import Adaptation
from fewshot_gp.models.cdkt.likelihood import predictive_probabilities
from fewshot_gp.models.episodic import EpisodicPredictor
from fewshot_gp.records import Tasks

SHARED_KEYS = (
    "temperature",
    "prior_mean",
    "samples",
    "kernel",
    "learn_prior_mean",
    "batch_norm",
    "balance_classes",
    "adapt_to_support",
    "average_mirrored",
)
"""The arguments of `CDKTPredictor` that are also `model.*` keys of the same name."""


class CDKTPredictor(EpisodicPredictor):
    """A Gaussian process (GP) classifier on a network's features, with the logistic-softmax likelihood.

    Each class has a latent function `f_c ~ GP(a, s · base(g(x), g(x')))`, where `g` is the backbone. All classes share
    the prior mean `a` and the scale `s`, so one model serves any number of classes. A query's scores are the posterior
    means of those functions, given the support set.

    Args:
        backbone: The name of the network that embeds the images, such as `conv4`.
        inputs: The size and channels of the images, or the width of a frozen encoder's features.
        temperature: The likelihood's temperature.
        prior_mean: `a`, or its initial value if it is learnt.
        sweeps: The number of mean-field sweeps for a prediction.
        samples: The number of draws over which the likelihood is averaged.
        kernel: The name of the base kernel.
        learn_prior_mean: Whether `a` is learnt.
        batch_norm: Whether the features are batch-normalised.
        balance_classes: Whether each class of a support set counts the same, however many images it has.
        adapt_to_support: Whether the features are centred and whitened for each support set.
        average_mirrored: Whether, outside training, an image's features are averaged with those of its mirror image.

    Attributes:
        base: The base kernel.
        mean: The current value of `a`.
    """

    kind = "cdkt"
    has_variance = True

    def __init__(
        self,
        backbone: str,
        inputs: InputFormat,
        temperature: float,
        prior_mean: float,
        sweeps: int,
        samples: int,
        kernel: str = "cosine",
        learn_prior_mean: bool = False,
        batch_norm: bool = False,
        balance_classes: bool = False,
        adapt_to_support: bool = False,
        average_mirrored: bool = False,
    ) -> None:
        super().__init__(backbone, inputs)
        self.temperature = temperature
        self.prior_mean = prior_mean
        self.sweeps = sweeps
        self.samples = samples
        self.kernel = kernel
        self.learn_prior_mean = learn_prior_mean
        self.batch_norm = batch_norm
        self.balance_classes = balance_classes
        self.adapt_to_support = adapt_to_support
        self.average_mirrored = average_mirrored
        self.base = find("kernel", kernel, BASE_KERNELS)()
        self.raw_scale = nn.Parameter(torch.zeros(()))  # The scale starts at softplus(0) = 0.69.
        self.mean: Tensor | float = nn.Parameter(torch.tensor(float(prior_mean))) if learn_prior_mean else prior_mean
        self.norm = nn.BatchNorm1d(self.width) if batch_norm else nn.Identity()

    @override
    def settings(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in ("sweeps", *SHARED_KEYS)}

    def gp_parameters(self) -> list[Tensor]:
        """Return the parameters of the kernel and the prior mean, without those of the network."""
        return [*self.parameters(recurse=False), *self.base.parameters()]

    @property
    def scale(self) -> Tensor:
        """The learnt positive factor that multiplies the base kernel."""
        return nn.functional.softplus(self.raw_scale)

    @override
    def embed(self, inputs: Tensor) -> Tensor:
        if self.training or not self.average_mirrored:
            return self.norm(super().embed(inputs))
        # They share one pass, with the originals first, since a heat map is read from the first row of one pass.
        original, mirrored = super().embed(torch.cat([inputs, inputs.flip(-1)])).chunk(2)
        return self.norm((original + mirrored) / 2)

    def latents(self, tasks: Tasks, sweeps: int | None = None) -> tuple[Tensor, Tensor]:
        """Compute the posterior of the queries' latent values, with gradients through all the sweeps.

        Args:
            tasks: A batch of B embedded episodes, each with M queries and C classes.
            sweeps: The number of mean-field sweeps. By default, the number for a prediction.

        Returns:
            The means and the variances, each [B, M, C].
        """
        scale = self.scale
        adapt = self._adaptation(tasks)
        blocks = self.base.blocks(adapt(tasks.support), adapt(tasks.query))
        kernel, cross, prior_variance = (scale * block for block in blocks)
        return self._posterior(kernel, tasks, sweeps or self.sweeps).predict(cross, prior_variance)

    def _adaptation(self, tasks: Tasks) -> Callable[[Tensor], Tensor]:
        """Return the function that adapts features to these support sets, or one that changes nothing."""
        if self.adapt_to_support:
            return Adaptation.of(tasks).__call__
        return lambda rows: rows

    def _conditioned(self, tasks: Tasks) -> tuple[Callable[[Tensor], Tensor], Tensor, mean_field.MeanFieldPosterior]:
        """Return the function that adapts features, the adapted support features, and the posterior given those."""
        adapt = self._adaptation(tasks)
        support = adapt(tasks.support)
        return adapt, support, self._posterior(self.scale * self.base.gram(support), tasks, self.sweeps)

    def _posterior(self, kernel: Tensor, tasks: Tasks, sweeps: int) -> mean_field.MeanFieldPosterior:
        targets = tasks.support_targets()
        powers = mean_field.balancing_powers(targets) if self.balance_classes else 1.0
        return mean_field.infer(
            kernel, targets, self.temperature, self.mean, sweeps, through_sweeps=True, powers=powers
        )

    @override
    def scores(self, tasks: Tasks) -> Tensor:
        return self.latents(tasks)[0]

    @override
    def raw_outputs(self, tasks: Tasks) -> tuple[Tensor, Tensor, Tensor]:
        return self._outputs(*self.latents(tasks))

    @override
    def given(self, tasks: Tasks) -> Callable[[Tensor], tuple[Tensor, Tensor, Tensor]]:
        adapt, support, posterior = self._conditioned(tasks)

        def outputs(query: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            _, cross, prior_variance = self.base.blocks(support, adapt(query))
            return self._outputs(*posterior.predict(self.scale * cross, self.scale * prior_variance))

        return outputs

    def contributions(self, tasks: Tasks, query: Tensor, label: int) -> tuple[Tensor, Tensor]:
        """Split one query's score for one class into what each support image adds, and the prior mean.

        Args:
            tasks: One episode, whose support set has S images.
            query: The D features of the image to explain, [1, D]. Gradients reach it.
            label: The number of the class.

        Returns:
            Each support image's contribution [1, S], and the prior mean as a scalar. They add up to the score.
        """
        with torch.no_grad():
            adapt, support, posterior = self._conditioned(tasks)
        query = adapt(query[None])
        length = query.norm().clamp_min(1e-12)
        _, cross, _ = self.base.blocks(support, query)
        # A cosine near 1 has almost no gradient, and a heat map needs one. The last factor is 1, but has a gradient.
        cross = self.scale * cross[..., 0] * (length / length.detach())
        return posterior.weights[:, label] * cross, torch.as_tensor(self.mean).to(cross)

    @override
    def bytes_needed(self, support_rows: int, ways: int) -> int:
        # A sweep holds about six float32 matrices for each class.
        return 6 * 4 * ways * support_rows**2

    def _outputs(self, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the scores, the uncalibrated probabilities, and the variances averaged over the classes."""
        return mean, predictive_probabilities(mean, variance, self.temperature, self.samples), variance.mean(-1)
