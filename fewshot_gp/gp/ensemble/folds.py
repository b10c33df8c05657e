"""Which training rows are held out, and with what weight."""

from typing import NamedTuple

import torch
from torch import Tensor

FOLDS = 4


class Fold(NamedTuple):
    """One split of the N training rows. Every class keeps at least one row.

    Attributes:
        held_out: A mask, [N].
        weights: The weight of each held-out row in the loss, [M].
    """

    held_out: Tensor
    weights: Tensor


def rank_in_class(labels: Tensor) -> Tensor:
    """0 for the first row of its class, 1 for the second, and so on: [N] to [N]."""
    ordered, order = labels.sort(stable=True)
    rank = torch.empty_like(labels)
    rank[order] = torch.arange(len(labels), device=labels.device) - torch.searchsorted(ordered, ordered)
    return rank


def make_folds(labels: Tensor, classes: int) -> list[Fold]:
    """Up to four folds by rank within the class, in which every class has the same total weight.

    A class with one example cannot be held out. Two more folds stand in for such classes: each cuts half of the
    other classes to one example, and holds out the rest of their rows. At 1 shot there is no fold.
    """
    counts = torch.bincount(labels, minlength=classes)
    size, rank = counts[labels], rank_in_class(labels)
    plural = int((counts > 1).sum())
    if plural == 0:
        return []
    # The weights add up to the number of rows that can be held out: that much evidence meets the penalty.
    class_weight = int((size > 1).sum()) / classes
    masks = [((size > 1) & (rank % FOLDS == fold), class_weight / size) for fold in range(FOLDS)]
    if plural < classes:
        half = ((counts > 1).cumsum(0) % 2)[labels]
        stand_in_weight = class_weight * (classes - plural) / plural / (size - 1).clamp_min(1)
        masks += [((half == side) & (rank > 0), stand_in_weight) for side in range(2)]
    return [Fold(mask, weights[mask]) for mask, weights in masks if mask.any()]
