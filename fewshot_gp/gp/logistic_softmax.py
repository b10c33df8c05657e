"""The tempered logistic-softmax likelihood."""

import functools

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid


def log_likelihood(latents: Tensor, temperature: float) -> Tensor:
    """`log p(y = k | f) = log σ(f_k/τ) − log Σ_c σ(f_c/τ)`, over the last axis of [..., C]."""
    return logsigmoid(latents / temperature).log_softmax(-1)


@functools.lru_cache(maxsize=16)
def _normal_draws(samples: int, classes: int) -> Tensor:
    """Fixed quasi-random standard normals in antithetic pairs, [samples rounded up to even, C]."""
    uniform = torch.quasirandom.SobolEngine(classes, scramble=True, seed=0).draw(
        (samples + 1) // 2, dtype=torch.float64
    )
    normal = torch.special.ndtri(uniform.clamp(1e-9, 1 - 1e-9))
    return torch.cat([normal, -normal])


def predictive_probabilities(mean: Tensor, variance: Tensor, temperature: float, samples: int) -> Tensor:
    """The likelihood averaged over `f ~ N(mean, diag variance)`: two [..., C] to [..., C].

    All rows share one set of draws, so a prediction does not depend on its batch or on any seed.
    """
    draws = _normal_draws(samples, mean.shape[-1]).to(mean)
    # Samples go last: reducing over a short class axis is several times faster when it is not the innermost.
    latents = torch.addcmul(mean[..., None] / temperature, variance.sqrt()[..., None] / temperature, draws.mT)
    return logsigmoid(latents).softmax(-2).mean(-1)
