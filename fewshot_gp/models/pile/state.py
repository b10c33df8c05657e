"""The predictions for a pile with its current labels. Each part is computed when it is first asked for."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from fewshot_gp._util.seeding import generator
from fewshot_gp.errors import FewShotError
from fewshot_gp.models.ensemble.named import zero_shot_scale
from fewshot_gp.models.inputs import checked_positions
from fewshot_gp.models.memory import require_memory
from fewshot_gp.models.pile.alone import NO_ROLES, Roles, Views, judge_alone
from fewshot_gp.models.pile.doubts import doubted_labels
from fewshot_gp.models.pile.rare import NO_CLASS, rare_rivals
from fewshot_gp.models.pile.space import Space
from fewshot_gp.models.pile.together import UNLABELLED, judge_together, smoother, stored_weights
from fewshot_gp.records import Features

MOST_ROWS = 250_000
# It is above zero so that a row whose every class is ruled out still has probabilities.
_WEIGHT_OF_RULED_OUT = 1e-12


def admit(rows: int, classes: int, device: torch.device) -> None:
    """Raise a `FewShotError` if a pile has too many rows, or cannot fit in memory.

    Args:
        rows: The number of images.
        classes: The number of classes.
        device: Where the pile would be computed.
    """
    if rows > MOST_ROWS:
        raise FewShotError(f"A pile may have {MOST_ROWS:,} images, and this has {rows:,}. Take a part of it.")
    job = f"A pile of {rows:,} images in {classes:,} classes"
    require_memory(4 * rows * (3000 + 18 * classes), job, "Take a part of it.", device)


class Workspace:
    """The computations on a pile that do not depend on its labels, and so are done only once.

    Args:
        features: The pile's M rows.
        classes: The number of classes, for the check of memory.
        seed: Decides the random order.
        roles: Which encoders are middle layers, and which read text.
        names: A name for each row. With them, the random order of the other rows survives adding or removing some.
        views: Gives the features of labelled rows' views, if they can be had.

    Attributes:
        random_order: All rows, in the order in which random ones are suggested.
    """

    def __init__(
        self,
        features: Features,
        classes: int,
        seed: int = 0,
        roles: Roles = NO_ROLES,
        names: Sequence[str] | None = None,
        views: Views | None = None,
    ) -> None:
        self.views = views
        self.roles = Roles(
            checked_positions(roles.middle_layers, features),
            checked_positions(roles.text_encoders, features, "text_encoders"),
        )
        admit(features.rows, classes, features.encoded[0].device)
        self.features = Features(features.encoded)
        self.seed = seed
        if names is None:
            self.random_order: list[int] = generator(seed, "pile", 0).permutation(features.rows).tolist()
        elif len(names) == features.rows:
            hashes = [hashlib.sha256(ascii((seed, name)).encode()).digest() for name in names]
            self.random_order = sorted(range(features.rows), key=hashes.__getitem__)
        else:
            raise FewShotError(f"There are {features.rows:,} rows, but {len(names):,} row_names.")

    @cached_property
    def space(self) -> Space:
        """The rows' coordinates and neighbours."""
        return Space.of(self.features)

    @cached_property
    def basis(self) -> Tensor:
        """The low-rank basis of a GP on all rows, as `together.smoother` gives it."""
        return smoother(self.space)


@dataclass(frozen=True)
class PileState:
    """A pile of M rows in C classes, of which some have labels.

    Attributes:
        workspace: The computations that do not depend on the labels.
        features: The rows, with any zero-shot scores.
        labels: Each row's class number, or `UNLABELLED`, [M].
        classes: The number of classes, C.
        ruled_out: Pairs of a row and a class that it is known not to be.
        given: A fitted model's probabilities of each row alone, [M, C], in place of a fit here.
    """

    workspace: Workspace
    features: Features
    labels: Tensor
    classes: int
    ruled_out: frozenset[tuple[int, int]] = frozenset()
    given: Tensor | None = None

    @property
    def usual_scale(self) -> float | None:
        """The factor that turns the zero-shot scores into logits, or None without any."""
        return None if self.features.prior is None else zero_shot_scale(self.features.prior)

    @property
    def rest(self) -> Tensor:
        """A mask [M] of the rows without a label."""
        return self.labels == UNLABELLED

    @property
    def calibrated(self) -> bool:
        """Whether there are at least two classes, and each has a labelled row."""
        return len(self.labels[~self.rest].unique()) == self.classes > 1

    @cached_property
    def alone(self) -> Tensor:
        """The probabilities of each row from the labelled rows only, [M, C]."""
        if self.given is not None:
            return self.given.float()
        workspace = self.workspace
        found = judge_alone(self.features, self.labels, self.classes, workspace.roles, workspace.views)
        return self._without_ruled_out(found)

    @cached_property
    def together(self) -> Tensor:
        """The probabilities of each row from all rows, [M, C]. A labelled row has its label."""
        workspace = self.workspace
        with torch.no_grad():
            found = judge_together(workspace.space, workspace.basis, self.alone, self.labels, stored_weights())
        return self._without_ruled_out(found)

    @cached_property
    def rare_rivals(self) -> Tensor:
        """Each unlabelled row's likeliest other class when judged alone, if that is much rarer, or `NO_CLASS`, [M]."""
        found = torch.full_like(self.labels, NO_CLASS)
        found[self.rest] = rare_rivals(self.alone[self.rest], self.together[self.rest])
        return found

    @cached_property
    def rare_suspects(self) -> Tensor:
        """The rows that are given a common class though their own evidence points to a rare one, the surest first."""
        confidence, own_class = self.alone.max(1)
        rows = torch.nonzero(self.rare_rivals == own_class)[:, 0]
        return rows[confidence[rows].argsort(descending=True, stable=True)]

    @cached_property
    def doubted(self) -> list[tuple[int, int, float]]:
        """The row, the likelier class and its probability for each label that looks wrong."""
        return doubted_labels(self.features, self.labels, self.classes, self.workspace.roles)

    def without(self, rows: Sequence[int]) -> "PileState":
        """Return the pile as it would be without the labels of the given `rows`."""
        if not rows:
            return self
        labels = self.labels.clone()
        labels[list(rows)] = UNLABELLED
        return replace(self, labels=labels)

    def _without_ruled_out(self, probabilities: Tensor) -> Tensor:
        if not self.ruled_out:
            return probabilities
        rows, classes = self.labels.new_tensor(list(self.ruled_out)).unbind(1)
        weights = probabilities.clamp_min(1e-9)
        weights[rows, classes] *= _WEIGHT_OF_RULED_OUT
        is_changed = self.rest & torch.zeros_like(self.rest).index_fill(0, rows, True)
        return torch.where(is_changed[:, None], weights / weights.sum(1, keepdim=True), probabilities)
