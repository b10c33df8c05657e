"""Kernels."""

import torch
from torch import Tensor
from torch.nn.functional import normalize


def unit(x: Tensor) -> Tensor:
    """Rows scaled to length 1, [..., D]. An all-zero row stays zero."""
    return normalize(x, dim=-1)


def cosine(x: Tensor, y: Tensor) -> Tensor:
    """`k(x, y) = x·y / (‖x‖ ‖y‖)`, from [..., N, D] and [..., M, D] to [..., N, M]."""
    return unit(x) @ unit(y).mT


def spherical_rbf(cosines: Tensor, sharpness: Tensor | float) -> Tensor:
    """`k = exp(β (cos − 1))`, element by element: for unit rows, the RBF kernel with length `β^(−1/2)`."""
    return torch.exp(sharpness * (cosines - 1))
