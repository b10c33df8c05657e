"""The baselines that score a patch by its distance to the nearest good patch: PatchCore and AnomalyDINO.

In shapes, B counts images, P an image's patches, M the good patches in the memory bank, and D features.
"""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, max_pool2d
from typing_extensions import override

from fewshot_gp._util.seeding import generator
from fewshot_gp.encoders.patches import Look, Tokens
from fewshot_gp.errors import FewShotError
from fewshot_gp.gp.kernels import unit
from fewshot_gp.models.anomaly.detector import Detector, Scored, joined, nothing
from fewshot_gp.models.memory import require_memory

_BANK_ROWS_AT_ONCE = 2048


def nearest(rows: Tensor, bank: Tensor, without: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Find each row's nearest neighbour in a memory bank.

    Args:
        rows: The patches, [P, D].
        bank: The good patches, [M, D].
        without: A mask [M] of good patches to pass over.

    Returns:
        The Euclidean distances [P], and the neighbours' positions in the bank [P].
    """
    distances, positions = [], []
    for start in range(0, len(bank), _BANK_ROWS_AT_ONCE):
        part = slice(start, start + _BANK_ROWS_AT_ONCE)
        to_all = torch.addmm(bank[part].square().sum(1), rows, bank[part].mT, alpha=-2)  # Less the rows' own squares.
        least = (to_all if without is None else to_all.masked_fill_(without[part], torch.inf)).min(1)
        distances.append(least.values)
        positions.append(start + least.indices)
    least = torch.stack(distances).min(0)
    squares = least.values + rows.square().sum(1)
    return squares.clamp_min(0).sqrt(), torch.stack(positions).gather(0, least.indices[None])[0]


@dataclass(eq=False, repr=False)
class NeighbourDetector(Detector):
    """A detector with a memory bank of good patches. It is fitted once, and its memory grows with the good images.

    Attributes:
        bank: The good patches, [M, D].
        owners: The number of the good image that each comes from, [M].
        waiting: Until it is calibrated, the good images' tokens, [N, blocks, h, w, D].
    """

    bank: Tensor = field(default_factory=nothing)
    owners: Tensor = field(default_factory=nothing)
    waiting: Tensor = field(default_factory=nothing)

    @abstractmethod
    def embed(self, patches: Tensor) -> Tensor:
        """Return the features [B, h, w, D] of images with the tokens `patches`, [B, blocks, h, w, width]."""

    @abstractmethod
    def score_image(self, patches: Tensor, without: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return one image's score, and its patches' scores [P].

        Args:
            patches: Its tokens, [blocks, h, w, width].
            without: A mask [M] of the good patches to pass over, or None.
        """

    @override
    def score(self, tokens: Sequence[Tokens]) -> Scored:
        patches = tokens[0].patches
        scores, maps = zip(*(self.score_image(image, None) for image in patches), strict=True)
        return Scored(torch.stack(scores), torch.stack(maps).unflatten(1, patches.shape[2:4]))

    @override
    def with_good(self, tokens: Sequence[Tokens], groups: Sequence[str | None]) -> Self:
        patches = tokens[0].patches
        plain = patches[:: 1 + len(self.turns)]
        rows = self.embed(patches).flatten(0, 2)
        needed = self.bank.nbytes + self.waiting.nbytes + rows.nbytes + plain.nbytes
        job = f"{self.method} with {len(groups):,} good images"
        require_memory(needed, job, "Use fewer, or the method gp_anomaly.", rows.device)
        numbers = torch.arange(len(self.groups), len(groups), device=rows.device)
        return replace(
            self._with_groups(unit(plain).sum(1), groups),
            bank=joined(self.bank, rows),
            owners=joined(self.owners, numbers.repeat_interleave(len(rows) // len(plain))),
            waiting=joined(self.waiting, plain),
        )

    @override
    def calibrated(self, views: Sequence[Tokens] | None) -> Self:
        assert views is not None
        can_hold_out = len(self.groups.unique()) > 1
        scores = [
            self.score_image(image, self.groups[self.owners] == group if can_hold_out else None)[0]
            for image, group in zip(self.waiting, self.groups, strict=True)
        ]
        view_scores = self.score(views).scores
        return replace(self, held_out_scores=torch.stack(scores), view_scores=view_scores, waiting=self.bank[:0])


@dataclass(eq=False, repr=False)
class PatchCoreDetector(NeighbourDetector):
    """PatchCore (Roth et al., 2022), on a vision transformer's middle blocks in place of a ResNet's middle stages.

    Attributes:
        coreset: The share of the good patches that the memory bank keeps.
        neighbours: The number of good patches by whose distances the score is weighted. 1 leaves it unweighted.
    """

    coreset: float = 0.25
    neighbours: int = 9

    kind = method = "patchcore"

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < self.coreset <= 1 or self.neighbours < 1:
            raise FewShotError("model.coreset must be above 0 and at most 1, and model.neighbours at least 1.")

    @override
    def looks(self, usual_side: int) -> list[Look]:
        return [Look(self._scale(usual_side), (1 / 2, 3 / 4))]

    @override
    def embed(self, patches: Tensor) -> Tensor:
        return avg_pool2d(patches.permute(0, 1, 4, 2, 3).flatten(1, 2), 3, 1, 1).permute(0, 2, 3, 1)

    @override
    def score_image(self, patches: Tensor, without: Tensor | None) -> tuple[Tensor, Tensor]:
        rows = self.embed(patches[None]).flatten(0, 2)
        distances, positions = nearest(rows, self.bank, without)
        worst = distances.argmax()
        bank = self.bank if without is None else self.bank[~without]
        count = min(self.neighbours, len(bank))
        if count < 2:
            return distances[worst], distances
        # The score counts less if the nearest good patch has others close around it.
        around = torch.cdist(self.bank[positions[worst], None], bank)[0].topk(count, largest=False).indices
        weight = 1 - (bank[around] - rows[worst]).norm(dim=1).softmax(0)[0]
        return weight * distances[worst], distances

    @override
    def calibrated(self, views: Sequence[Tokens] | None) -> Self:
        chosen = self._farthest_first(max(1, round(self.coreset * len(self.bank))))
        return NeighbourDetector.calibrated(replace(self, bank=self.bank[chosen], owners=self.owners[chosen]), views)

    def _farthest_first(self, count: int) -> list[int]:
        """Choose a coreset greedily, by distances in a random projection to 128 dimensions."""
        if count == len(self.bank):
            return list(range(count))
        rows = self.bank @ self.bank.new_tensor(
            generator(self.seed, "coreset", 0).normal(size=(self.bank.shape[1], 128))
        )
        squares = rows.square().sum(1)
        to_chosen = torch.full_like(squares, torch.inf)
        chosen = [0]
        while len(chosen) < count:
            to_chosen = to_chosen.minimum(squares - 2 * (rows @ rows[chosen[-1]]) + squares[chosen[-1]])
            chosen.append(int(to_chosen.argmax()))
        return chosen


@dataclass(eq=False, repr=False)
class AnomalyDINODetector(NeighbourDetector):
    """AnomalyDINO (Damm et al., 2025): the mean of the top 1% of the last block's cosine distances.

    Its `resolution` is that of an image's shorter side, as in its paper.

    Attributes:
        masking: Whether to score only the foreground, which the first principal component of an image's tokens marks.
    """

    masking: bool = False

    kind = method = "anomaly_dino"

    @override
    def looks(self, usual_side: int) -> list[Look]:
        return [Look(self._scale(usual_side) * max(self.aspect, 1 / self.aspect) ** 0.5, (1.0,))]

    @override
    def embed(self, patches: Tensor) -> Tensor:
        return unit(patches[:, 0])

    @override
    def score_image(self, patches: Tensor, without: Tensor | None) -> tuple[Tensor, Tensor]:
        distances = nearest(unit(patches[0]).flatten(0, 1), self.bank, without)[0].square() / 2
        if self.masking:
            distances = distances * _foreground(patches[0]).flatten()
        return distances.topk(max(1, len(distances) // 100)).values.mean(), distances


def _foreground(tokens: Tensor) -> Tensor:
    """Return AnomalyDINO's mask [h, w] of an image's `tokens` [h, w, D], with its authors' constants for DINOv2."""
    centred = tokens - tokens.mean((0, 1))
    rows = centred.flatten(0, 1)
    component = centred @ torch.linalg.eigh(rows.mT @ rows).eigenvectors[:, -1]
    height, width = component.shape
    middle = component[height // 5 : height - height // 5, width // 5 : width - width // 5]
    if (middle > 10).sum() < (middle < -10).sum():
        component = -component
    dilated_twice = max_pool2d((component > 10).float()[None], 5, 1, 2)
    return -max_pool2d(-dilated_twice, 3, 1, 1)[0]
