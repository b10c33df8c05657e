"""Batch norm by a support set's statistics, in any network."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import batch_norm
from torch.overrides import TorchFunctionMode


class SupportNorm(TorchFunctionMode):
    """Within it, batch norm takes its mean and variance from the first `rows` of a batch, and keeps no running ones.

    So a query's answer depends on the support set, and never on the other queries.
    """

    def __init__(self, rows: int) -> None:
        super().__init__()
        self.rows = rows

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self._normalise if func is batch_norm else func)(*args, **kwargs or {})

    def _normalise(
        self, x: Tensor, *_: Any, weight: Tensor | None, bias: Tensor | None, eps: float, **__: Any
    ) -> Tensor:
        if len(x) == self.rows:
            return batch_norm(x, None, None, weight, bias, True, 0.0, eps)
        along = (-1, *[1] * (x.ndim - 2))
        variance, mean = torch.var_mean(x[: self.rows], (0, *range(2, x.ndim)), correction=0)
        if not torch.is_grad_enabled():  # Faster, but it passes no gradient to the statistics.
            return batch_norm(x, mean, variance, weight, bias, False, 0.0, eps)
        gain = (variance + eps).rsqrt() * (1 if weight is None else weight)
        return torch.addcmul(((0 if bias is None else bias) - mean * gain).view(along), x, gain.view(along))
