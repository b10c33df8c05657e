"""An optimizer that moves convolution filters by Muon, and all other parameters by AdamW.

Muon is from Jordan et al., "Muon: An optimizer for hidden layers in neural networks" (2024). PyTorch's own version
takes only matrices, and Lightning's automatic optimization takes only one optimizer.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import AdamW
from typing_extensions import override

from fewshot_gp.errors import FewShotError

_MOMENTUM = 0.9
_ITERATIONS = 5
# The published coefficients of x, x³ and x⁵. Five rounds take any value from 0.003 to 1 to between 0.68 and 1.21.
_POLYNOMIAL = (3.4445, -4.775, 2.0315)


def orthogonalised(matrix: Tensor) -> Tensor:
    """Bring a matrix's singular values close to 1 and keep its singular vectors, by Newton-Schulz iteration.

    Args:
        matrix: Any matrix [rows, columns]. Directions in which it is zero stay zero.

    Returns:
        A matrix of the same shape.
    """
    if matrix.shape[0] > matrix.shape[1]:  # The products below are smaller for a wide matrix.
        return orthogonalised(matrix.mT).mT
    linear, cubic, quintic = _POLYNOMIAL
    matrix = matrix / matrix.norm().clamp_min(1e-12)
    for _ in range(_ITERATIONS):
        gram = matrix @ matrix.mT
        matrix = linear * matrix + (cubic * gram + quintic * gram @ gram) @ matrix
    return matrix


class MuonWithAdamW(AdamW):
    """AdamW, except that convolution filters step along their orthogonalised Nesterov momentum.

    A few directions dominate a layer's gradient. Muon steps equally far in all of them, so the rest are learnt sooner.

    Args:
        groups: The groups of parameters, as for AdamW. A filter keeps its group's weight decay.
        lr: AdamW's learning rate, for the groups that have none of their own.
        muon_lr: The learning rate of the filters, which are the parameters with four dimensions.

    Raises:
        FewShotError: If there are no filters.
    """

    def __init__(self, groups: list[dict[str, Any]], lr: float, muon_lr: float) -> None:
        split = []
        for group in groups:
            filters = [parameter for parameter in group["params"] if parameter.ndim == 4]
            others = [parameter for parameter in group["params"] if parameter.ndim != 4]
            split.append(group | {"params": others, "muon": False})
            if filters:
                split.append(group | {"params": filters, "muon": True, "lr": muon_lr})
        if not any(group["muon"] for group in split):
            raise FewShotError("model.muon_lr is for convolution filters, but this backbone trains none. Remove it.")
        super().__init__(split, lr=lr, weight_decay=0)

    @override
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        for group in self.param_groups:
            if group["muon"]:
                self._move_filters(group)
        super().step()
        return loss

    @torch.no_grad()
    def _move_filters(self, group: dict[str, Any]) -> None:
        for filters in group["params"]:
            if filters.grad is None:
                continue
            state = self.state[filters]
            if not state:
                state["momentum"] = torch.zeros_like(filters)
                state["step"] = torch.zeros(())  # AdamW looks for it when it loads a checkpoint.
            state["momentum"].mul_(_MOMENTUM).add_(filters.grad)
            direction = filters.grad + _MOMENTUM * state["momentum"]
            filters.mul_(1 - group["lr"] * group["weight_decay"])
            filters.sub_(orthogonalised(direction.flatten(1)).reshape_as(filters), alpha=group["lr"])
            filters.grad = None  # AdamW's step then leaves these filters alone.
