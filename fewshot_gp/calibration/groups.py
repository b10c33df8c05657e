"""Finding the training rows that are not independent of one another, such as augmented copies and video frames."""

from collections.abc import Hashable, Sequence

import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.special import ndtri
from torch import Tensor

from fewshot_gp.gp.kernels import unit
from fewshot_gp.records import Examples

# Of the median squared distance within a class, and of the mean one between any two rows.
_OF_A_CLASS, _OF_ALL = 0.45, 0.03
# Fewer rows do not show how widely their distances range.
_FEWEST_ROWS, _OF_A_SMALL_CLASS = 8, 0.3
# With fewer features, tight classes are no sign of copies.
_FEWEST_FEATURES = 32
_BY_CHANCE = 0.01


def with_near_copies(train: Examples) -> Examples:
    """`train`, in whose `groups` each near copy has joined its original, and whatever that is grouped with.

    Two rows of a class are near copies if they lie far closer together than that class's rows do as a rule, and than
    other classes' do. A class of nothing but copies has no such rule, so the distance between all rows gives one too.
    """
    units = [unit(x.float()) for x in train.features.encoded]
    spreads = [2 * x.var(0, correction=0).sum() for x in units]
    rows = torch.cat([x / spread.clamp_min(1e-8).sqrt() for x, spread in zip(units, spreads, strict=True)], 1)
    real = train.real().nonzero()[:, 0]
    members = [own for own in real[train.labels[real].argsort(stable=True)].split(_sizes(train)) if len(own) > 1]
    if not members or max(spreads) < 1e-8:
        return train
    above = [torch.ones(len(own), len(own), dtype=torch.bool, device=own.device).triu_(1) for own in members]
    distances = [torch.cdist(rows[own], rows[own]).square_().div_(len(units)) for own in members]
    ordered = (x[mask].sort().values for x, mask in zip(distances, above, strict=True))
    usual, far = torch.stack([x[[(len(x) - 1) // 2, (len(x) - 1) * 9 // 10]] for x in ordered]).unbind(1)
    stretch, floor = float((far / usual.clamp_min(1e-8)).median()), _OF_ALL * (rows.shape[1] >= _FEWEST_FEATURES)
    pairs = []
    for own, found, mask, typical in zip(members, distances, above, usual.clamp_max(usual.median()), strict=True):
        most = _OF_A_CLASS if len(own) >= _FEWEST_ROWS else _OF_A_SMALL_CLASS
        limit = min(most, _closest_by_chance(stretch, len(own))) * float(typical)
        pairs.append(own[(mask & (found < max(limit, floor, 1e-6))).nonzero().mT])
    return joined(train, torch.cat(pairs, 1))


def _closest_by_chance(stretch: float, rows: int) -> float:
    """The share of the median squared distance within which one in a hundred of so many independent rows has another.

    `stretch` is the ninth decile over the median, which is large where rows vary in few directions. Such distances are
    about chi-squared, so their cube roots are about normal (Wilson and Hilferty, 1931).
    """
    return max(0, 1 + (stretch ** (1 / 3) - 1) * ndtri(_BY_CHANCE / rows) / ndtri(0.9)) ** 3


def joined(train: Examples, pairs: Tensor) -> Examples:
    """With the groups of each two rows in `pairs` [2, K] made one, unless both were given a group.

    Among large groups some pair is always close by chance, and would soon make all of them one.
    """
    numbers = train.group_numbers()
    pairs = pairs[:, (numbers.bincount()[numbers[pairs]] == 1).any(0)]
    if not pairs.numel():
        return train
    groups, count = numbers.cpu().numpy(), len(train.labels)
    links = coo_array(([1] * pairs.shape[1], tuple(groups[pairs.cpu().numpy()])), shape=(count, count))
    return train._replace(groups=train.labels.new_tensor(connected_components(links, directed=False)[1][groups]))


def numbered(names: Sequence[Hashable]) -> Tensor | None:
    """`Examples.groups` from each row's name for its group. A row whose name is None is alone."""
    first: dict[Hashable, int] = {}
    numbers = [row if name is None else first.setdefault(name, row) for row, name in enumerate(names)]
    return None if numbers == list(range(len(names))) else torch.tensor(numbers)


def _sizes(train: Examples) -> list[int]:
    return torch.bincount(train.labels[train.real()], minlength=train.classes).tolist()
