"""The tempered logistic-softmax likelihood, and its averages under a Gaussian.

Averages use one fixed set of quasi-random draws for all rows, so a result depends on no batch and on no seed.
"""

import functools
import math

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

_FLOOR = 1e-12
_EXPONENTIAL = 37  # Below minus this, σ and exp agree to float64's precision.


def log_likelihood(latents: Tensor, temperature: float) -> Tensor:
    """`log p(y = k | f) = log σ(f_k/τ) − log Σ_c σ(f_c/τ)`, over the last axis of [..., C]."""
    return logsigmoid(latents / temperature).log_softmax(-1)


def predictive_probabilities(mean: Tensor, variance: Tensor, temperature: float, samples: int) -> Tensor:
    """`E p(y | f)` under `f ~ N(mean, diag variance)`: two [..., C] to [..., C]."""
    logits = _logits(mean, variance, temperature, samples)
    # Logarithms would cost five times as much. Far below zero σ is exp, so lifting a draw there changes no ratio.
    sigmoids = logits.sub_((logits.detach().amax(-2, keepdim=True) + _EXPONENTIAL).clamp_max(0)).sigmoid_()
    return (sigmoids / sigmoids.sum(-2, keepdim=True)).mean(-1)


def log_predictive_probabilities(mean: Tensor, variance: Tensor, temperature: float, samples: int) -> Tensor:
    """`log E p(y | f)`, finite also where the probability underflows: two [..., C] to [..., C]."""
    logs = logsigmoid(_logits(mean, variance, temperature, samples)).log_softmax(-2)
    return logs.logsumexp(-1) - math.log(logs.shape[-1])


def expected_log_likelihood(mean: Tensor, variance: Tensor, temperature: float, samples: int) -> Tensor:
    """`E log p(y | f)`: two [..., C] to [..., C]."""
    return logsigmoid(_logits(mean, variance, temperature, samples)).log_softmax(-2).mean(-1)


def _logits(mean: Tensor, variance: Tensor, temperature: float, samples: int) -> Tensor:
    """`(mean + √variance ε) / τ`, [..., C, samples]. A short class axis reduces faster if it is not the last."""
    draws = _normal_draws(samples, mean.shape[-1], mean.device, mean.dtype)
    deviation = variance.clamp_min(_FLOOR).sqrt()
    return torch.addcmul(mean[..., None] / temperature, deviation[..., None] / temperature, draws)


@functools.cache
@torch.inference_mode(False)  # Training may reuse what a test made.
def _normal_draws(samples: int, classes: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Standard normals in antithetic pairs, [C, samples rounded up to even]."""
    sobol = torch.quasirandom.SobolEngine(classes, scramble=True, seed=0)
    normal = torch.special.ndtri(sobol.draw((samples + 1) // 2, dtype=torch.float64).clamp(1e-9, 1 - 1e-9))
    return torch.cat([normal, -normal]).mT.contiguous().to(device, dtype)
