"""What the GP baselines share: a deep kernel `k(x, x') = s · base(g(x), g(x'))`, with one `s` for all classes."""

import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor, nn

from fewshot_gp._util.discovery import find
from fewshot_gp.gp.deep_kernels import BASE_KERNELS
from fewshot_gp.models.baselines.episodic.base import EpisodicBaseline, Keys
from fewshot_gp.models.episodic import Outputs
from fewshot_gp.records import Tasks


@dataclass
class KernelKeys(Keys):
    """A GP on a deep kernel.

    Args:
        kernel: The base kernel: cosine, linear, rbf, laplacian, matern, polynomial, or a plugin's.
        scale: Where the kernel's learnt scale starts.
        batch_norm: Whether the features are batch-normalised.
    """

    kernel: str = "cosine"
    scale: float = 1.0
    batch_norm: bool | None = False

    def __post_init__(self) -> None:
        super().__post_init__()
        find("kernel", self.kernel, BASE_KERNELS)


K = TypeVar("K", bound=KernelKeys)


class DeepKernelBaseline(EpisodicBaseline[K]):
    has_variance = True

    def build(self) -> None:
        self.base = BASE_KERNELS[self.keys.kernel]()
        self.log_scale = nn.Parameter(torch.tensor(math.log(self.keys.scale)))
        self.norm = nn.BatchNorm1d(self.width) if self.keys.batch_norm else nn.Identity()

    @abstractmethod
    def condition(self, kernel: Tensor, tasks: Tasks) -> Callable[[Tensor, Tensor], Outputs]:
        """From the support's kernel [B, S, S]: what takes `k*` [B, S, M] and `k**` [B, M] to the queries' outputs."""

    def embed(self, inputs: Tensor) -> Tensor:
        return self.norm(super().embed(inputs))

    def gram(self, features: Tensor) -> Tensor:
        return self.log_scale.exp() * self.base.gram(features)

    def given(self, tasks: Tasks) -> Callable[[Tensor], Outputs]:
        predict = self.condition(self.gram(tasks.support), tasks)
        return lambda query: predict(*(self.log_scale.exp() * x for x in self.base.blocks(tasks.support, query)[1:]))

    def raw_outputs(self, tasks: Tasks) -> Outputs:
        return self.given(tasks)(tasks.query)

    def scores(self, tasks: Tasks) -> Tensor:
        return self.raw_outputs(tasks)[0]
