"""Mean-field inference for GP classification with the logistic-softmax likelihood (Ke et al., 2023).

Gamma, Poisson and Pólya-Gamma variables make the model conditionally conjugate, so each sweep is in closed form.
Shapes: `...` is any batch of episodes, C the classes, N the labelled points and M the queries.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import softplus

_WARM_UP = 20
_START_VARIANCE = 0.01
_FLOOR = 1e-12


class Auxiliaries(NamedTuple):
    """The factors of the auxiliary variables.

    Attributes:
        tilt: `f̃ = √(μ² + v) / τ`, [..., C, N].
        log_rate: `log γ = ψ(α) − μ/(2τ) − log 2C − log cosh(f̃/2)`, [..., C, N].
        shape: `α = 1 + Σ_c γ`, [..., 1, N].
        omega: `ω = (γ + y) tanh(f̃/2) / (2f̃)`, [..., C, N].
    """

    tilt: Tensor
    log_rate: Tensor
    shape: Tensor
    omega: Tensor


class MeanFieldPosterior(NamedTuple):
    """One Gaussian a class, with covariance `(K⁻¹ + diag W)⁻¹`, held in a form that never inverts `K`.

    Attributes:
        mean: `μ = a + K ν`, [..., C, N].
        variance: The marginal variances `v`, [..., C, N].
        weights: `ν`, [..., C, N].
        root_precision: The diagonal of `S = √W`, with `W = ω/τ²`, [..., C, N].
        inverse_factor: `L⁻¹`, with `L Lᵀ = I + S K S`, [..., C, N, N].
        prior_mean: `a`.
        auxiliaries: The factors that this Gaussian was updated from.
    """

    mean: Tensor
    variance: Tensor
    weights: Tensor
    root_precision: Tensor
    inverse_factor: Tensor
    prior_mean: Tensor | float
    auxiliaries: Auxiliaries

    def predict(self, cross: Tensor, prior_variance: Tensor) -> tuple[Tensor, Tensor]:
        """The latent mean `a + k*ᵀ ν` and variance `k** − ‖L⁻¹ S k*‖²` of queries, each [..., M, C].

        Args:
            cross: The kernel of labelled points and queries, [..., N, M].
            prior_variance: `k**`, [..., M].
        """
        mean = self.prior_mean + self.weights @ cross
        return mean.mT, _variance(self.inverse_factor, self.root_precision, cross, prior_variance).mT

    def kl_divergence(self) -> Tensor:
        """`Σ_c KL(q(f_c) ‖ p(f_c)) = Σ_c ½ (νᵀ(μ − a) − Σ_n W v) + Σ_n log L_nn`, [...]."""
        quadratic = self.weights * (self.mean - self.prior_mean) - self.root_precision.square() * self.variance
        return (0.5 * quadratic - self.inverse_factor.diagonal(dim1=-2, dim2=-1).log()).sum((-2, -1))


def infer(
    kernel: Tensor,
    targets: Tensor,
    temperature: float,
    prior_mean: Tensor | float,
    sweeps: int,
    through_sweeps: bool = False,
    powers: Tensor | float = 1.0,
) -> MeanFieldPosterior:
    """Run `sweeps` sweeps.

    Sweeps start at the labels. From the prior, wrong classes feel no push, and a network trained on the
    resulting bound collapses to one feature vector.

    Args:
        kernel: `K`, [..., N, N]. It may be singular.
        targets: One-hot labels `y`, [..., C, N].
        temperature: `τ`.
        prior_mean: `a`.
        sweeps: At least 1.
        through_sweeps: Whether gradients pass through every sweep. If not, they reach `kernel` and `prior_mean`
            through the last Gaussian update only, which is all that a bound needs. The start is a constant.
        powers: How often each point counts, [..., 1, N]: its likelihood is raised to this. `elbo` assumes 1.
    """
    with torch.no_grad():
        prior_variance = kernel.diagonal(dim1=-2, dim2=-1)[..., None, :]
        mean = (2 * targets - 1) * prior_variance.clamp_min(0).sqrt()
        shape = torch.ones_like(prior_variance)
        auxiliaries = _update_auxiliaries(mean, _START_VARIANCE * prior_variance, shape, targets, temperature, _WARM_UP)
    with torch.set_grad_enabled(through_sweeps and torch.is_grad_enabled()):
        for _ in range(sweeps - 1):
            posterior = _update_gaussian(kernel, targets, auxiliaries, temperature, prior_mean, powers)
            auxiliaries = _update_auxiliaries(
                posterior.mean, posterior.variance, auxiliaries.shape, targets, temperature, repeats=1
            )
    return _update_gaussian(kernel, targets, auxiliaries, temperature, prior_mean, powers)


def balancing_powers(targets: Tensor) -> Tensor:
    """`n_min / n_c` for each point of class `c`, so that every class counts as the smallest does.

    From one-hot [..., C, N] to [..., 1, N].
    """
    sizes = targets.sum(-1)[..., None, :] @ targets
    return sizes.amin(-1, keepdim=True) / sizes


def elbo(posterior: MeanFieldPosterior, targets: Tensor, temperature: float) -> Tensor:
    """The evidence lower bound of each episode, [...], for the one-hot `targets` [..., C, N] that were inferred from.

    ```
    Σ_{n,c} [−(y + γ) log(2 cosh(f̃/2)) + (y − γ) μ/(2τ) − (ω/2)((μ² + v)/τ² − f̃²) + γ (ψ(α) − log C + 1 − log γ)]
    + Σ_n [−log C + log Γ(α) + (1 − α) ψ(α)] − Σ_c KL_c
    ```
    """
    tilt, log_rate, shape, omega = posterior.auxiliaries
    rate, digamma, log_classes = log_rate.exp(), shape.digamma(), math.log(targets.shape[-2])
    second_moment = (posterior.mean.square() + posterior.variance) / temperature**2
    per_entry = (
        -(targets + rate) * _log_two_cosh_half(tilt)
        + (targets - rate) * posterior.mean / (2 * temperature)
        - omega / 2 * (second_moment - tilt.square())
        + rate * (digamma - log_classes + 1 - log_rate)
    )
    per_point = shape.lgamma() + (1 - shape) * digamma - log_classes
    return per_entry.sum((-2, -1)) + per_point.sum((-2, -1)) - posterior.kl_divergence()


def _log_two_cosh_half(x: Tensor) -> Tensor:
    """`log(2 cosh(x/2))` for `x ≥ 0`, without overflow."""
    return x / 2 + softplus(-x)


def _update_auxiliaries(
    mean: Tensor, variance: Tensor, shape: Tensor, targets: Tensor, temperature: float, repeats: int
) -> Auxiliaries:
    """Update `f̃`, then the coupled pair `γ`, `α` `repeats` times, then `ω`."""
    tilt = (mean.square() + variance).clamp_min(_FLOOR).sqrt() / temperature
    offset = -mean / (2 * temperature) - math.log(targets.shape[-2]) - _log_two_cosh_half(tilt)
    for _ in range(repeats):
        log_rate = shape.digamma() + offset
        shape = 1 + log_rate.exp().sum(-2, keepdim=True)
    omega = (log_rate.exp() + targets) * torch.tanh(tilt / 2) / (2 * tilt)
    return Auxiliaries(tilt, log_rate, shape, omega)


def _update_gaussian(
    kernel: Tensor,
    targets: Tensor,
    auxiliaries: Auxiliaries,
    temperature: float,
    prior_mean: Tensor | float,
    powers: Tensor | float,
) -> MeanFieldPosterior:
    """`ν = r − S B⁻¹ S K r`, with `r = (y − γ)/(2τ) − W a` and `B = I + S K S`."""
    precision = auxiliaries.omega * (powers / temperature**2)
    root = precision.clamp_min(_FLOOR**2).sqrt()
    identity = torch.eye(kernel.shape[-1], dtype=kernel.dtype, device=kernel.device)
    inverse = _InverseFactor.apply(identity + root[..., None] * kernel[..., None, :, :] * root[..., None, :], identity)
    pull = (targets - auxiliaries.log_rate.exp()) * (powers / (2 * temperature)) - precision * prior_mean
    half = (inverse * (root * (pull @ kernel))[..., None, :]).sum(-1, keepdim=True)
    weights = pull - root * (inverse * half).sum(-2)
    variance = _variance(inverse, root, kernel, kernel.diagonal(dim1=-2, dim2=-1))
    return MeanFieldPosterior(prior_mean + weights @ kernel, variance, weights, root, inverse, prior_mean, auxiliaries)


def _variance(inverse_factor: Tensor, root: Tensor, cross: Tensor, prior_variance: Tensor) -> Tensor:
    """`k** − ‖L⁻¹ S k*‖²`, [..., C, M]."""
    half = (inverse_factor * root[..., None, :]).flatten(-3, -2) @ cross
    explained = half.unflatten(-2, root.shape[-2:]).square().sum(-2)
    return (prior_variance[..., None, :] - explained).clamp_min(0)


class _InverseFactor(torch.autograd.Function):
    """`M = L⁻¹` for a symmetric `B = L Lᵀ`, [..., N, N].

    On a GPU a small triangular solve costs as much as dozens of products. With `M`, a sweep needs one solve and
    its gradient none: `dM = −Φ(M dB Mᵀ) M`, where `Φ` keeps the lower triangle and halves the diagonal.
    """

    @staticmethod
    def forward(ctx: Any, matrix: Tensor, identity: Tensor) -> Tensor:
        factor, failed = torch.linalg.cholesky_ex(matrix)
        inverse = torch.linalg.solve_triangular(factor, identity, upper=False)
        # B's eigenvalues are at least 1, so only a diverged kernel fails. Raising here would stall a GPU.
        inverse.masked_fill_(failed.bool()[..., None, None], math.nan)
        ctx.save_for_backward(inverse, identity)
        return inverse

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        inverse, identity = ctx.saved_tensors
        lower = (gradient @ inverse.mT).tril() * (identity / 4 - 0.5)
        return inverse.mT @ (lower + lower.mT) @ inverse, None
