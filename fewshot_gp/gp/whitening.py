"""Within-class whitening of one encoder's features."""

from typing import NamedTuple

import torch
from torch import Tensor

from fewshot_gp.gp.kernels import unit

# Unit rows that differ from their class mean by less than this, squared, differ by rounding alone.
_NO_SCATTER = 1e-10


def class_means(rows: Tensor, labels: Tensor, classes: int) -> Tensor:
    """The mean row of each class: [N, D] and [N] to [C, D]. Every class must have a row."""
    members = torch.nn.functional.one_hot(labels, classes).to(rows.dtype)
    return members.mT @ rows / members.sum(0)[:, None]


class Whitening(NamedTuple):
    """`z = unit((x − μ) W)`, where `W Wᵀ ∝ (S + tr(S)/N · I)⁻¹`.

    `S` is the within-class scatter (a sum, not a mean) and `μ` the mean of the class means. Only cosines of `z`
    are used, and they are the same for every such `W`, so it comes from a Cholesky factor, the cheapest root.

    Attributes:
        centre: `μ`, [D].
        left: `W` itself, [D, D]; or with `right`, `W = I − left · right`, [D, R].
        right: None, or [R, D].
    """

    centre: Tensor
    left: Tensor
    right: Tensor | None

    def __call__(self, rows: Tensor) -> Tensor:
        """[M, D] to unit rows [M, D]."""
        centred = rows - self.centre
        projected = centred @ self.left
        return unit(projected if self.right is None else centred - projected @ self.right)


def fit_whitening(rows: Tensor, labels: Tensor, classes: int) -> Whitening:
    """Fit on unit rows [N, D] and labels [N], by factoring the smaller of the N × N and D × D sides."""
    means = class_means(rows, labels, classes)
    centre = means.mean(0)
    residuals = rows - means[labels]
    ridge = residuals.square().sum() / len(rows)
    if ridge < _NO_SCATTER:
        return Whitening(centre, residuals[:0].mT, residuals[:0])

    scaled = residuals / ridge.sqrt()  # U, with S + ridge·I ∝ I + UᵀU
    identity = torch.eye(min(scaled.shape), dtype=rows.dtype, device=rows.device)
    if rows.shape[1] <= len(rows):
        factor = torch.linalg.cholesky(identity + scaled.mT @ scaled)
        return Whitening(centre, torch.linalg.solve_triangular(factor, identity, upper=False).mT, None)

    # With L Lᵀ = I + U Uᵀ, the matrix I − Uᵀ L⁻ᵀ (L + I)⁻¹ U is a square root of (I + UᵀU)⁻¹.
    factor = torch.linalg.cholesky(identity + scaled @ scaled.mT)
    left = torch.linalg.solve_triangular(factor, scaled, upper=False).mT
    return Whitening(centre, left, torch.linalg.solve_triangular(factor + identity, scaled, upper=False))
