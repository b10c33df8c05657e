"""The Gaussian half of a Pólya-Gamma Gibbs sampler.

A likelihood `Π e^{κψ} / cosh(ψ/2)^b` of R logits `ψ ~ N(0, G)` is Gaussian in `ψ`, given `ω ~ PG(b, ψ)`.
Shapes: `...` is any batch of episodes, chains and classes.
"""

from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from fewshot_gp.gp.linear_algebra import factor, whiten

_JITTER = 1e-6
_STEEP = 100  # From a tilt of about 180, the library's default method draws far too large a PG(1, z).


def draw_polya_gamma(counts: Tensor, tilts: Tensor, random: np.random.Generator) -> Tensor:
    """`PG(counts, tilts)`, element by element. It is 0 where the count is, and NaN where the tilt is not finite."""
    from polyagamma import random_polyagamma

    b, z = (x.double().cpu().numpy() for x in (counts, tilts))
    draws, wanted = np.where(np.isfinite(z), 0, np.nan), (b > 0) & np.isfinite(z)  # It never returns from a NaN.
    for method, rows in ((None, wanted & (abs(z) < _STEEP)), ("alternate", wanted & (abs(z) >= _STEEP))):
        if rows.any():
            draws[rows] = random_polyagamma(b[rows], z[rows], method=method, random_state=random)
    return torch.from_numpy(draws).to(tilts)


def draw_normal(like: Tensor, random: np.random.Generator) -> Tensor:
    return torch.from_numpy(random.standard_normal(like.shape, dtype="float32")).to(like)


def prior_root(kernel: Tensor) -> Tensor:
    """`L` with `L Lᵀ ≈ K`, for drawing from a prior whose kernel [..., N, N] may be singular."""
    ridge = _JITTER * kernel.diagonal(0, -2, -1).sum(-1) + _JITTER
    return factor(kernel.double(), ridge[..., None, None]).to(kernel.dtype)


class Conditional(NamedTuple):
    """`ψ` given `ω`: a regression on `κ/ω` with noise `1/ω`, in a form that allows `ω = 0` and never inverts `G`.

    Attributes:
        root: The diagonal of `S = √ω`, [..., R].
        lower: `L`, with `L Lᵀ = I + S G S`, [..., R, R].
        fitted: `L⁻¹ S⁻¹ κ`, [..., R, 1].
    """

    root: Tensor
    lower: Tensor
    fitted: Tensor

    @classmethod
    def of(cls, covariance: Tensor, kappa: Tensor, omega: Tensor) -> Self:
        """From `G` [..., R, R], and `κ` and `ω` [..., R]. Gradients reach `G`."""
        root = omega.sqrt()
        lower = factor(covariance * (root[..., None] * root[..., None, :]), 1.0)
        return cls(root, lower, whiten(lower, (kappa / root.clamp_min(1e-12))[..., None]))

    def log_evidence(self) -> Tensor:
        """`log p(y, ω | G)`, but for terms without `G`, [...]. Its mean gradient is that of `log p(y | G)`."""
        return -self.fitted.square().sum((-2, -1)) / 2 - self.lower.diagonal(0, -2, -1).log().sum(-1)

    def project(self, cross: Tensor) -> tuple[Tensor, Tensor]:
        """For M variables whose covariance with `ψ` is `cross` [..., R, M]: their mean [..., M], and `V` [..., R, M].

        `Vᵀ V` is what their prior covariance loses.
        """
        half = whiten(self.lower, self.root[..., None] * cross)
        return (half * self.fitted).sum(-2), half

    def correction(self, prior_draw: Tensor, random: np.random.Generator) -> Tensor:
        """`w` [..., R] such that `ψ₀ + G w` is a posterior draw, for a prior draw `ψ₀` (Matheron's rule)."""
        observed = (self.root * prior_draw + draw_normal(prior_draw, random))[..., None]
        solved = torch.linalg.solve_triangular(self.lower.mT, self.fitted - whiten(self.lower, observed), upper=True)
        return self.root * solved[..., 0]
