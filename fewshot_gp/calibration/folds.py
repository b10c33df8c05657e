"""Which training rows are held out, and with what weight."""

from typing import NamedTuple

import torch
from torch import Tensor

from fewshot_gp.records import Examples

FOLDS = 4
# This many held-out rows settle a handful of parameters, and each further fold costs as much as the first.
_ENOUGH_ROWS = 800


class Fold(NamedTuple):
    """One split of the N training rows. Every class keeps at least one row.

    Attributes:
        held_out: A mask, [N].
        kept: A mask [N] of the rows that the GP is conditioned on. Whitening sees all that are not held out.
        weights: The weight of each held-out row in the loss, [M].
    """

    held_out: Tensor
    kept: Tensor
    weights: Tensor


def rank_in_class(labels: Tensor) -> Tensor:
    """0 for the first row of its class, 1 for the second, and so on: [N] to [N]."""
    ordered, order = labels.sort(stable=True)
    rank = torch.empty_like(labels)
    rank[order] = torch.arange(len(labels), device=labels.device) - torch.searchsorted(ordered, ordered)
    return rank


def can_hold_out(train: Examples) -> Tensor:
    """A mask [N] of the real rows that are not alone in their class."""
    return train.real() & (train.counts()[train.labels] > 1)


def cross_validation_folds(labels: Tensor, usable: Tensor, count: int) -> list[Tensor]:
    """Up to `count` masks [N] that hold each of the `usable` rows [N] once, and share every class out evenly."""
    rank = rank_in_class(labels)
    return [mask for fold in range(min(count, len(labels))) if (mask := usable & (rank % count == fold)).any()]


def make_folds(train: Examples, enough_rows: int = _ENOUGH_ROWS) -> list[Fold]:
    """Up to four folds by rank within the class, over which every class has the same total weight.

    A class with two or three examples gives one to every fold, in turn: a fold in which it is never the answer would
    teach that small classes are rare. A class with one example cannot be held out. Two more folds stand in for such
    classes: each cuts half of the others to one example, and holds out the rest. At 1 shot there is no fold.
    """
    labels, usable, rank = train.labels, can_hold_out(train), rank_in_class(train.labels)
    if not usable.any():
        return []
    cycle = torch.bincount(labels[usable], minlength=train.classes).clamp(1, FOLDS)[labels]
    masks: list[Tensor] = []
    for fold in range(int(cycle.max())):
        if sum(int(mask.sum()) for mask in masks) < enough_rows:
            masks.append(usable & (rank % cycle == fold % cycle))

    def shares(masks: list[Tensor]) -> Tensor:
        """One over the number of rows that these folds hold out of each row's class, [N]."""
        held = torch.cat([labels[mask] for mask in masks])
        return 1 / torch.bincount(held, minlength=train.classes).clamp_min(1)[labels]

    # The weights add up to the number of distinct rows held out: that much evidence meets the penalty.
    class_weight = int(torch.stack(masks).any(0).sum()) / train.classes
    weighted = [(mask, class_weight * shares(masks)) for mask in masks]
    plural = train.counts() > 1
    half = (plural.cumsum(0) % 2)[labels]
    if singles := int((~plural).sum()):
        rest = usable & (rank > 0)
        weights = class_weight * singles / (train.classes - singles) * shares([rest])
        weighted += [(rest & (half == side), weights) for side in range(2)]
    folds = []
    for mask, weights in weighted:
        # Leaving one row of every class would leave nothing to whiten with, unlike the final fit. So half of the
        # classes are scored at a time, and whitening keeps the others' rows.
        leaves_pairs = int((~mask).sum()) > train.classes
        for scored in [mask] if leaves_pairs else [mask & (half == side) for side in range(2)]:
            if scored.any():
                folds.append(Fold(scored, ~mask, weights[scored]))
    return folds
