"""Base kernels with learnt parameters, which every GP here can take. Each is about 1 on the diagonal."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from fewshot_gp.gp.kernels import RADIAL_KERNELS, RadialKernel, unit


class BaseKernel(nn.Module, ABC):
    """A function of the features' inner products. Features are scaled to length 1, unless a kernel says otherwise."""

    def blocks(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """From [..., N, D] and [..., M, D]: `k(x, x)` [..., N, N], `k(x, y)` [..., N, M], `diag k(y, y)` [..., M]."""
        x, y = self.scaled(x), self.scaled(y)
        inner = x @ x.mT
        own, other = inner.diagonal(dim1=-2, dim2=-1), torch.linalg.vector_norm(y, dim=-1).square()
        return (
            self.of_products(inner, own[..., None], own[..., None, :]),
            self.of_products(x @ y.mT, own[..., None], other[..., None, :]),
            self.of_products(other, other, other),
        )

    def gram(self, x: Tensor) -> Tensor:
        """`k(x, x)`, from [..., N, D] to [..., N, N]."""
        x = self.scaled(x)
        inner = x @ x.mT
        own = inner.diagonal(dim1=-2, dim2=-1)
        return self.of_products(inner, own[..., None], own[..., None, :])

    def scaled(self, x: Tensor) -> Tensor:
        return unit(x)

    def forward(self, cosines: Tensor) -> Tensor:
        """`k` of unit rows, from their cosines. It is all that the GP ensemble asks for."""
        return self.of_products(cosines, one := cosines.new_ones(()), one)

    @abstractmethod
    def of_products(self, xy: Tensor, xx: Tensor, yy: Tensor) -> Tensor:
        """`k` from `x·y`, `x·x` and `y·y`, element by element."""


class Cosine(BaseKernel):
    """`k = x·y / (‖x‖ ‖y‖)`."""

    def of_products(self, xy: Tensor, xx: Tensor, yy: Tensor) -> Tensor:
        return xy


class Linear(Cosine):
    """`k = x·y / D`, on the features as they are: at length 1 it would be the cosine."""

    def scaled(self, x: Tensor) -> Tensor:
        return x * x.shape[-1] ** -0.5


class Radial(BaseKernel):
    """One of the ensemble's kernels of `‖x − y‖² / ℓ²`. The length `ℓ` starts at 0.69."""

    def __init__(self, shape: RadialKernel) -> None:
        super().__init__()
        self.shape, self.raw_length = shape, nn.Parameter(torch.zeros(()))

    def of_products(self, xy: Tensor, xx: Tensor, yy: Tensor) -> Tensor:
        return self.shape((xx + yy - 2 * xy).clamp_min(0) / softplus(self.raw_length).square())


class Polynomial(BaseKernel):
    """`k = ((x·y + c) / (1 + c))²`. The offset `c` starts at 0.69."""

    def __init__(self) -> None:
        super().__init__()
        self.raw_offset = nn.Parameter(torch.zeros(()))

    def of_products(self, xy: Tensor, xx: Tensor, yy: Tensor) -> Tensor:
        offset = softplus(self.raw_offset)
        return ((xy + offset) / (1 + offset)).square()


BASE_KERNELS: dict[str, Callable[[], BaseKernel]] = {
    "cosine": Cosine,
    "linear": Linear,
    "rbf": lambda: Radial(RADIAL_KERNELS["rbf"]),
    "laplacian": lambda: Radial(RADIAL_KERNELS["laplacian"]),
    "matern": lambda: Radial(RADIAL_KERNELS["matern"]),
    "polynomial": Polynomial,
}
