"""Batched Cholesky factors and their solves."""

import math

import torch
from torch import Tensor


def factor(matrix: Tensor, ridge: Tensor | float) -> Tensor:
    """`L` with `L Lᵀ = matrix + ridge · I`, [..., N, N]. It is NaN where a diverged kernel has none."""
    identity = torch.eye(matrix.shape[-1], dtype=matrix.dtype, device=matrix.device)
    lower, failed = torch.linalg.cholesky_ex(matrix + ridge * identity)
    return lower.masked_fill(failed.bool()[..., None, None], math.nan) if failed.any() else lower


def whiten(lower: Tensor, columns: Tensor) -> Tensor:
    """`L⁻¹ X` for `X` [..., N, M]."""
    return torch.linalg.solve_triangular(lower, columns, upper=False)
