"""OVE PG GP: Snell and Zemel, "Bayesian Few-Shot Classification with One-vs-Each Pólya-Gamma Augmented Gaussian
Processes" (2021)."""

import math

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, one_hot

from fewshot_gp.models.baselines.episodic.gibbs import GibbsBaseline
from fewshot_gp.models.baselines.episodic.polya_gamma import Conditional, draw_normal, draw_polya_gamma, prior_root


def contrasts(targets: Tensor) -> Tensor:
    """`e_y − e_c` for each point's label `y` and each other class `c`: one-hot [B, C, N] to [B, N, C − 1, C]."""
    ways = targets.shape[1]
    others = (targets.argmax(1)[..., None] + torch.arange(1, ways, device=targets.device)) % ways
    return targets.mT[:, :, None] - one_hot(others, ways)


class OneVsEach(GibbsBaseline):
    """`p(y = k | f) = Π_{c ≠ k} σ(f_k − f_c)`. A sweep draws `ω ~ PG(1, ψ)` and then `ψ`, the N (C − 1) differences."""

    name, batch_norm_for = "ove_pg", "ml"

    def sample(self, kernel: Tensor, targets: Tensor, sweeps: int) -> Conditional:
        random, pairs = self.random(), contrasts(targets)
        covariance = torch.einsum("bnm,bnic,bmjc->bnimj", kernel, pairs, pairs).flatten(3).flatten(1, 2)

        def differences(latents: Tensor) -> Tensor:
            return torch.einsum("bnic,bkcn->bkni", pairs, latents).flatten(2)

        with torch.no_grad():
            start, root = self.start(kernel, targets), prior_root(kernel)[:, None]
            psi = differences(start)
            ones = torch.ones_like(psi)
            for sweep in range(1, sweeps + 1):
                omega = draw_polya_gamma(ones, psi, random)
                if sweep < sweeps:
                    prior = differences(draw_normal(start, random) @ root.mT)
                    weights = Conditional.of(covariance[:, None], ones / 2, omega).correction(prior, random)
                    psi = prior + weights @ covariance
        return Conditional.of(covariance[:, None], ones / 2, omega)

    def per_chain(self, given: Conditional, targets: Tensor, cross: Tensor, prior: Tensor) -> tuple[Tensor, ...]:
        """Each `E σ(f_k − f_c)` is `σ(μ / √(1 + πv/8))`, and their products are normalised over `k`."""
        ways = targets.shape[1]
        joint = torch.einsum("bnm,bnic->bnimc", cross, contrasts(targets)).flatten(3).flatten(1, 2)
        mean, half = (x.unflatten(-1, (-1, ways)) for x in given.project(joint[:, None]))
        lost = torch.einsum("bkrmc,bkrmd->bkmcd", half, half)
        variance = (prior[:, None, :, None] - lost.diagonal(0, -2, -1)).clamp_min(0)
        spread = (variance[..., None] + variance[..., None, :] + 2 * lost).clamp_min(0)
        gaps = mean[..., None] - mean[..., None, :]  # A class against itself adds the same to every class.
        return logsigmoid(gaps * (1 + math.pi / 8 * spread).rsqrt()).sum(-1).log_softmax(-1), mean, variance

    def bytes_needed(self, support_rows: int, ways: int) -> int:
        return 4 * 4 * self.keys.chains * support_rows * ways**2 * (support_rows + 100)
