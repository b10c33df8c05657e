"""The logistic-softmax Gibbs sampler: Galy-Fajou et al., "Multi-Class Gaussian Process Classification Made
Conjugate" (2019), trained across episodes as by Snell and Zemel (2021)."""

import torch
from torch import Tensor

from fewshot_gp.models.baselines.episodic.gibbs import GibbsBaseline
from fewshot_gp.models.baselines.episodic.polya_gamma import Conditional, draw_normal, draw_polya_gamma, prior_root
from fewshot_gp.models.cdkt.likelihood import log_predictive_probabilities

_SAMPLES = 32  # For each chain.
_LARGEST_RATE = 1e6


class LogisticSoftmaxGibbs(GibbsBaseline):
    """`p(y = k | f) = σ(f_k) / Σ_c σ(f_c)`.

    A sweep draws `λ ~ Exp(Σ_c σ(f_c))`, `n_c ~ Poisson(λ σ(−f_c))`, `ω_c ~ PG(y_c + n_c, f_c)`, and then each class's
    `f_c` with `κ = (y_c − n_c) / 2`.
    """

    name, batch_norm_for = "ls_gibbs", "pl"

    def sample(self, kernel: Tensor, targets: Tensor, sweeps: int) -> Conditional:
        random, y = self.random(), targets[:, None]
        with torch.no_grad():
            f, root = self.start(kernel, targets), prior_root(kernel)[:, None]
            for sweep in range(1, sweeps + 1):
                waits = f.new_tensor(random.standard_exponential(f[:, :, :1].shape)) / f.sigmoid().sum(2, keepdim=True)
                rates = (waits * (-f).sigmoid()).nan_to_num(0).clamp_max(_LARGEST_RATE)
                counts = f.new_tensor(random.poisson(rates.cpu().numpy()))
                kappa, omega = (y - counts) / 2, draw_polya_gamma(y + counts, f, random)
                if sweep < sweeps:
                    prior = draw_normal(f, random) @ root.mT
                    weights = Conditional.of(kernel[:, None, None], kappa, omega).correction(prior, random)
                    f = prior + weights @ kernel[:, None]
        return Conditional.of(kernel[:, None, None], kappa, omega)

    def per_chain(self, given: Conditional, targets: Tensor, cross: Tensor, prior: Tensor) -> tuple[Tensor, ...]:
        mean, half = given.project(cross[:, None, None])
        mean, variance = mean.mT, (prior[:, None, None] - half.square().sum(-2)).clamp_min(0).mT
        return log_predictive_probabilities(mean, variance, 1.0, _SAMPLES), mean, variance

    def bytes_needed(self, support_rows: int, ways: int) -> int:
        return 4 * 4 * self.keys.chains * ways * (support_rows + _SAMPLES) * (support_rows + 100)
