"""Exact GP regression with C outputs that share one kernel, and so one Cholesky factor."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fewshot_gp.errors import FewShotError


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

    def influence(self, cross: Tensor) -> Tensor:
        """`k*ᵀ A⁻¹`, the weight of each training row's label in the mean: [M, N] to [M, N]."""
        return torch.cholesky_solve(cross.mT, self.factor).mT

    def covariance(self, cross: Tensor, prior_covariance: Tensor) -> Tensor:
        """`K** − K*ᵀ A⁻¹ K*`, from [M, N] and [M, M] to float64 [M, M]."""
        half = torch.linalg.solve_triangular(self.factor, cross.mT, upper=False).double()
        covariance = torch.addmm(prior_covariance.double(), half.mT, half, alpha=-1)
        return (covariance + covariance.mT) / 2

    def leave_one_out(
        self, targets: Tensor, noise: Tensor | float, groups: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Each training row's posterior given the others, or those of other `groups` [N], from `Y` [N, C] and `σ²`.

        The mean `Y − A⁻¹R / diag(A⁻¹)` is [N, C], and the variance `1 / diag(A⁻¹) − σ²` is float64 [N].
        """
        inverse = torch.cholesky_inverse(self.factor)
        errors, variance = self.weights / inverse.diagonal()[:, None], 1 / inverse.diagonal().double()
        if groups is not None:
            numbers, sizes = groups.unique(return_counts=True)
            for rows in (groups == number for number in numbers[sizes > 1]):
                block = inverse[rows][:, rows].inverse()
                errors[rows], variance[rows] = block @ self.weights[rows], block.diagonal().double()
        return targets - errors, (variance - noise).clamp_min(0)


def cholesky(matrix: Tensor) -> Tensor:
    """The factor of `A`, of which only the lower triangle is read."""
    factor, failed = torch.linalg.cholesky_ex(matrix)
    if failed:
        raise FewShotError(
            "The kernel matrix is not positive definite at this precision. Lower the learning rate, or use float64: "
            '--trainer.precision 64, or dtype="float64" in Python.'
        )
    return factor


def condition(kernel: Tensor, residuals: Tensor, noise: Tensor | float) -> ExactPosterior:
    """The posterior given the kernel [N, N], the residuals [N, C] and the noise variance `σ²`.

    Only the lower triangle of `kernel` is read. It is overwritten with `A`, since a copy may take gigabytes.
    """
    kernel.diagonal().add_(noise)
    factor = cholesky(kernel)
    return ExactPosterior(factor, torch.cholesky_solve(residuals, factor))


class _Solve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, matrix: Tensor, right: Tensor) -> Tensor:
        factor = cholesky(matrix)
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
