"""A Gaussian process on the features of good patches. Its posterior variance says how strange a new patch is.

The kernel is `k(x, x') = exp(x · x' − 1)` on unit rows. The GP is conditioned on M inducing patches only, which a
randomly pivoted Cholesky factorisation chooses among all good ones. In shapes, P counts new patches, K the patches of
known defects, and D features.
"""

import functools
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.linalg import cholesky, solve_triangular

_NOISE = 0.005
_PIVOTS_AT_ONCE = 32
# A pivot's chance grows with this power of its variance. Always taking the largest would spend too many on outliers.
_GREED = 3
# The noise on a defect's target, as a share of the defects' mean variance.
_DEFECT_NOISE = 0.3


def kernel(first: Tensor, second: Tensor) -> Tensor:
    """Return the kernel [P, Q] between the unit rows `first` [P, D] and `second` [Q, D]."""
    return (first @ second.mT).sub_(1).exp_()


def _factor(gram: Tensor, noise: float | Tensor = _NOISE) -> Tensor:
    return cholesky(gram + noise * torch.eye(len(gram), device=gram.device))


def choose_inducing(rows: Tensor, count: int, random: np.random.Generator) -> Tensor:
    """Choose the rows that leave little variance at all the others.

    Args:
        rows: N unit rows, [N, D].
        count: The most rows to choose.
        random: The generator to draw from.

    Returns:
        The positions of the chosen rows.
    """
    if len(rows) <= count:
        return torch.arange(len(rows), device=rows.device)
    factor = rows.new_empty(count, len(rows))
    variance = rows.new_ones(len(rows))
    is_chosen = torch.zeros_like(variance, dtype=torch.bool)
    for start in range(0, count, _PIVOTS_AT_ONCE):
        # The largest log weights plus Gumbel noise are a weighted sample without replacement.
        keys = _GREED * variance.clamp_min(1e-9).log() + rows.new_tensor(random.gumbel(size=len(rows)))
        pivots = keys.masked_fill(is_chosen, -torch.inf).topk(min(_PIVOTS_AT_ONCE, count - start)).indices
        covariance = kernel(rows[pivots], rows) - factor[:start, pivots].mT @ factor[:start]
        new_rows = solve_triangular(_factor(covariance[:, pivots]), covariance, upper=False)
        factor[start : start + len(pivots)] = new_rows
        variance -= new_rows.square().sum(0)
        is_chosen[pivots] = True
    return is_chosen.nonzero()[:, 0]


@dataclass(frozen=True, eq=False)
class PatchGP:
    """The GP of one kind of patch. Good patches have the value 0, and the patches of known defects a positive one.

    A patch's score is its posterior variance given the good patches, plus its posterior mean given the defects too.

    Attributes:
        inducing: The good patches that it is conditioned on, [M, D].
        defects: The patches of known defects, [K, D].
        lifts: Each defect patch's value, as a multiple of its variance, [K].
    """

    inducing: Tensor
    defects: Tensor
    lifts: Tensor

    @functools.cached_property
    def factor(self) -> Tensor:
        """The Cholesky factor of the inducing patches' kernel matrix with noise, [M, M]."""
        return _factor(kernel(self.inducing, self.inducing))

    @functools.cached_property
    def _precision(self) -> Tensor:
        return torch.cholesky_inverse(self.factor.double())

    @functools.cached_property
    def _defect_terms(self) -> tuple[Tensor, Tensor]:
        """The weights [K] of the defects in the posterior mean, and their share of each whitened kernel row, [M]."""
        whitened = self.whiten(kernel(self.defects, self.inducing))
        covariance = kernel(self.defects, self.defects) - whitened @ whitened.mT
        variances = covariance.diagonal().clamp_min(0)
        factor = _factor(covariance, _NOISE + _DEFECT_NOISE * variances.mean())
        weights = torch.cholesky_solve((self.lifts * variances)[:, None], factor)[:, 0]
        return weights, weights @ whitened

    def whiten(self, cross: Tensor) -> Tensor:
        """Return the kernel `cross` [P, M] with the inducing patches, times the inverse of the factor's transpose."""
        return solve_triangular(self.factor, cross.mT, upper=False).mT

    def variance(self, rows: Tensor) -> Tensor:
        """Return the posterior variance [P] of the patches `rows` [P, D], given the good patches."""
        return 1 - self.whiten(kernel(rows, self.inducing)).square().sum(-1)

    def scores(self, rows: Tensor, without: Tensor | None = None) -> Tensor:
        """Return the scores [P] of the patches `rows` [P, D].

        Args:
            rows: The patches.
            without: A mask [M] of inducing patches to score them without. That takes no new factorisation.
        """
        cross = kernel(rows, self.inducing)
        whitened = self.whiten(cross)
        variance = 1 - whitened.square().sum(-1)
        mean = torch.zeros_like(variance)
        if len(self.defects):
            weights, explained = self._defect_terms
            mean = kernel(rows, self.defects) @ weights - whitened @ explained
        if without is not None:
            # Removing the rows S adds (P k)_Sᵀ (P_SS)⁻¹ (P k')_S to the covariance, where P is the precision matrix.
            precision = self._precision[without]
            removed = solve_triangular(cholesky(precision[:, without]), precision, upper=False)
            restored = cross.double() @ removed.mT
            variance = variance + restored.square().sum(-1).float()
            if len(self.defects):
                mean = mean + (restored @ (removed @ (weights @ kernel(self.defects, self.inducing)).double())).float()
        return variance.clamp_min(0) + mean.clamp_min(0)
