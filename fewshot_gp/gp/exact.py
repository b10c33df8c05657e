"""Exact GP regression with C outputs that share one kernel, and so one Cholesky factor."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor


class ExactPosterior(NamedTuple):
    """With `A = K + σ²I` and residuals `R = Y − m(X)`.

    Attributes:
        factor: `L` with `L Lᵀ = A`, [N, N].
        weights: `A⁻¹ R`, [N, C].
    """

    factor: Tensor
    weights: Tensor

    def mean(self, cross: Tensor) -> Tensor:
        """`k*ᵀ A⁻¹ R`, to be added to the prior mean: from the kernel [M, N] of new and training rows to [M, C]."""
        return cross @ self.weights

    def variance(self, cross: Tensor, prior_variance: Tensor | float) -> Tensor:
        """`k** − k*ᵀ A⁻¹ k*`, from [M, N] to float64 [M].

        Variances crowd just under `k**`, so the subtraction is done in float64 to keep their order.
        """
        explained = torch.linalg.solve_triangular(self.factor, cross.mT, upper=False).square().sum(0)
        return (prior_variance - explained.double()).clamp_min(0)

    def log_marginal_likelihood(self, residuals: Tensor) -> Tensor:
        """`−½ [tr(Rᵀ A⁻¹ R) + C log|A| + N C log 2π]`, for the residuals [N, C] that were conditioned on."""
        rows, outputs = residuals.shape
        log_determinant = 2 * self.factor.diagonal().log().sum()
        fit = (residuals * self.weights).sum()
        return -0.5 * (fit + outputs * log_determinant + rows * outputs * math.log(2 * math.pi))


def add_noise(kernel: Tensor, noise: Tensor | float) -> Tensor:
    """`A = K + σ²I`, [N, N]."""
    return kernel.diagonal_scatter(kernel.diagonal() + noise)


def condition(kernel: Tensor, residuals: Tensor, noise: Tensor | float) -> ExactPosterior:
    """The posterior given the kernel [N, N], the residuals [N, C] and the noise variance `σ²`."""
    factor = torch.linalg.cholesky(add_noise(kernel, noise))
    return ExactPosterior(factor, torch.cholesky_solve(residuals, factor))


class _Solve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, matrix: Tensor, right: Tensor) -> Tensor:
        factor = torch.linalg.cholesky(matrix)
        solution = torch.cholesky_solve(right, factor)
        ctx.save_for_backward(factor, solution)
        return solution

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        factor, solution = ctx.saved_tensors
        adjoint = torch.cholesky_solve(gradient, factor)
        return -adjoint @ solution.mT, adjoint


def solve(matrix: Tensor, right: Tensor) -> Tensor:
    """`A⁻¹ R` for a positive definite `A` [N, N] and `R` [N, C].

    The gradient reuses the factor and costs O(N² C), where autograd through the factorisation costs O(N³).
    """
    return _Solve.apply(matrix, right)
