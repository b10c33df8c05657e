"""A low-dimensional space for a pile's rows, with each row's nearest neighbours.

It needs no labels, so it is computed once for a pile.
"""

import math
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from fewshot_gp.gp.kernels import unit
from fewshot_gp.models.ensemble.model import structure_weights
from fewshot_gp.records import Features

WIDTH = 192
NEIGHBOURS = 8
_SAMPLE = 10_000
_BLOCK = 2**24  # The most cosines at once.
_VARIANCE_FLOOR = 0.3
_MOST_EXACT = 20_000  # On a CPU, more rows are compared only with those of the nearest cells.
_ROWS_A_CELL = 200
_CELLS_SEARCHED = 12


class Space(NamedTuple):
    """The coordinates of a pile's M rows in R dimensions, and each row's K nearest neighbours.

    Attributes:
        rows: The first principal components of all encoders' features, [M, R], with a mean square norm of about 1.
        directions: Unit rows, with the largest components evened out, [M, R]. Their cosines measure nearness.
        neighbours: The numbers of the nearest other rows, the nearest first, [M, K].
    """

    rows: Tensor
    directions: Tensor
    neighbours: Tensor

    @classmethod
    def of(cls, features: Features) -> Self:
        """Build the space from a pile's `features`, with the principal axes fitted on up to 10,000 of its rows."""
        sample = Features(features.encoded).select(slice(None, None, 1 + features.rows // _SAMPLE)).to(torch.float32)
        weights = structure_weights(sample, 0.05) if sample.rows > 1 else torch.ones(len(sample.encoded))
        centres = []
        scales = []
        for x, weight in zip(map(unit, sample.encoded), weights, strict=True):
            variance = x.var(0, correction=0)
            scale = (variance / variance.mean().clamp_min(1e-12) + _VARIANCE_FLOOR).rsqrt()
            centres.append(x.mean(0))
            scales.append(scale * (weight / (variance * scale**2).sum().clamp_min(1e-8)).sqrt())

        def joined(part: Features) -> Tensor:
            return (torch.cat([unit(x.float()) for x in part.encoded], 1) - torch.cat(centres)) * torch.cat(scales)

        variances, axes = _principal_axes(joined(sample))
        starts = range(0, features.rows, _SAMPLE)
        rows = torch.cat([joined(features.select(slice(start, start + _SAMPLE))) @ axes for start in starts])
        directions = unit(rows * (variances + 2 * variances.mean() + 1e-12) ** -0.25)
        return cls(rows, directions, _nearest(directions))


def _principal_axes(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Return the variances [R] and axes [D, R] of centred rows [M, D], from the smaller of their two Gram matrices."""
    is_tall = len(rows) >= rows.shape[1]
    values, vectors = torch.linalg.eigh((rows.mT @ rows if is_tall else rows @ rows.mT).double())
    values = values.flip(0)[:WIDTH].clamp_min(0).float()
    vectors = vectors.flip(1)[:, :WIDTH].float()
    axes = vectors if is_tall else rows.mT @ vectors / (values + 1e-6).sqrt()
    return values / len(rows), axes


def _nearest(directions: Tensor) -> Tensor:
    count = min(NEIGHBOURS, len(directions) - 1)
    if len(directions) > _MOST_EXACT and directions.is_cpu:
        return _nearly_nearest(directions, count)
    found = []
    for rows in torch.arange(len(directions), device=directions.device).split(max(1, _BLOCK // len(directions))):
        cosines = (directions[rows] @ directions.mT).scatter_(1, rows[:, None], -2)
        found.append(cosines.topk(count).indices)
    return torch.cat(found)


def _nearly_nearest(directions: Tensor, count: int) -> Tensor:
    """Find each row's neighbours [M, count] through Faiss's inverted file, in time that is nearly linear in M."""
    import faiss

    rows = directions.detach().contiguous().numpy()
    faiss.omp_set_num_threads(torch.get_num_threads())
    cells = math.ceil(len(rows) / _ROWS_A_CELL)
    index: Any = faiss.index_factory(rows.shape[1], f"IVF{cells},Flat", faiss.METRIC_INNER_PRODUCT)
    index.cp.max_points_per_centroid = 50
    index.train(rows)
    index.add(rows)
    index.nprobe = _CELLS_SEARCHED
    # Rows of one cell search much the same cells, which then stay in the CPU's cache.
    order = index.quantizer.assign(rows, 1)[:, 0].argsort(kind="stable")
    found = torch.from_numpy(index.search(rows[order], count + 1)[1][order.argsort()])
    # Among exact copies, a row need not be its own first result. A search of nearly empty cells gives −1.
    own = torch.arange(len(found))[:, None]
    is_useless = (found == own) | (found < 0)
    return found.where(found >= 0, own).gather(1, is_useless.byte().argsort(dim=1, stable=True))[:, :count]
