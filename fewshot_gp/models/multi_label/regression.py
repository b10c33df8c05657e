"""GP regression on many targets with one factorisation, with exact held-out results even where targets are unknown."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor


class Block(NamedTuple):
    """What leaving out each of G groups of S rows does to some of the labels.

    Attributes:
        rows: The rows of each group, [G, S].
        labels: The K labels, which are known for the same rows, [K].
        precision: The rows of the inverse kernel matrix among the rows that those labels are known for, [G, S, N].
        errors: Each target minus its prediction from the other groups, [G, S, K].
    """

    rows: Tensor
    labels: Tensor
    precision: Tensor
    errors: Tensor


class Regression:
    """The posterior of a GP for each label, whose prior mean is that label's mean target.

    Args:
        kernel: The kernel among the training rows, with the noise on its diagonal, [N, N].
        targets: Their targets, [N, C].

    Attributes:
        precision: The inverse of `kernel`, in float64.
        means: Each label's prior mean, [C].
        coefficients: The posterior mean at `x` is `means + k(x) · coefficients`. They are 0 at unknown targets, [N, C].
    """

    def __init__(self, kernel: Tensor, targets: Tensor) -> None:
        self.precision = torch.cholesky_inverse(torch.linalg.cholesky(kernel.double()))
        self.means = targets.double().nanmean(0).nan_to_num()
        self._unknown = targets.isnan()
        residuals = (targets - self.means).nan_to_num()
        self.coefficients = torch.zeros_like(residuals)
        for labels, precision in self._by_pattern():
            self.coefficients[:, labels] = precision @ residuals[:, labels]

    def blocks(self, groups: Tensor) -> Iterator[Block]:
        """Yield the results of leaving out each group, where `groups` [N] numbers each row's group."""
        members = groups_by_size(groups)
        for labels, precision in self._by_pattern():
            is_unknown = self._unknown[:, labels[0]].double()
            for rows in members:
                among = precision[rows[:, :, None], rows[:, None]] + is_unknown[rows].diag_embed()
                errors = torch.linalg.solve(among, self.coefficients[:, labels][rows])
                yield Block(rows, labels, precision[rows], errors)

    def held_out(self, kernel: Tensor, groups: Tensor) -> Tensor:
        """Return each row's posterior mean, less `means`, from the other groups' rows, [N, C].

        Args:
            kernel: The kernel among the training rows, without the noise, [N, N].
            groups: The number of each row's group, [N].
        """
        kernel = kernel.double()
        found = kernel @ self.coefficients
        for rows, labels, precision, errors in self.blocks(groups):
            found[rows[:, :, None], labels] -= kernel[rows] @ precision.mT @ errors
        return found

    def _by_pattern(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the labels [K] that are known for the same rows, and the inverse kernel [N, N] among those rows."""
        patterns, numbers = self._unknown.unique(dim=1, return_inverse=True)
        for number, is_unknown in enumerate(patterns.mT):
            precision = self.precision
            if is_unknown.any():
                crossing = precision[is_unknown]
                precision = precision - crossing.mT @ torch.linalg.solve(crossing[:, is_unknown], crossing)
                precision *= ~is_unknown[:, None] & ~is_unknown
            yield (numbers == number).nonzero()[:, 0], precision


def groups_by_size(groups: Tensor) -> list[Tensor]:
    """Return the rows [G, S] of all groups of each size S, where `groups` [N] numbers each row's group."""
    order = groups.argsort(stable=True)
    sizes = groups.bincount()[groups[order]]
    return [order[sizes == size].view(-1, size) for size in sizes.unique().tolist()]
