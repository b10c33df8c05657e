"""Lists of labelled image files, and seeded k-shot subsets of them."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from fewshot_gp.errors import FewShotError, listing
from fewshot_gp.seeding import generator

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Split:
    """Image files with labels, which index `classes`."""

    paths: Sequence[Path]
    labels: Sequence[int]
    classes: Sequence[str]

    @classmethod
    def from_groups(cls, groups: Mapping[str, Sequence[Path]]) -> Self:
        """From class names to files. Both are sorted, so that no result depends on a file system's order."""
        classes = sorted(groups)
        paths = [path for name in classes for path in sorted(groups[name])]
        return cls(paths, [label for label, name in enumerate(classes) for _ in groups[name]], classes)

    def __len__(self) -> int:
        return len(self.paths)

    def rows_by_class(self) -> list[np.ndarray]:
        labels = np.asarray(self.labels, dtype=np.int64)
        counts = np.bincount(labels, minlength=len(self.classes))
        return np.split(np.argsort(labels, kind="stable"), counts.cumsum()[:-1])

    def require_images(self, minimum: int, need: str, remedy: str) -> None:
        """Refuse classes with fewer than `minimum` images. `need` says who needs them, and `remedy` what to do."""
        counts = [len(rows) for rows in self.rows_by_class()]
        if short := [
            f"{name} has {count}" for name, count in zip(self.classes, counts, strict=True) if count < minimum
        ]:
            raise FewShotError(f"Too few images: {need} {minimum} a class, but {listing(short)}. {remedy}")

    def require_files(self) -> None:
        if absent := [path for path in self.paths if not path.is_file()]:
            raise FewShotError(
                f"The data set lists images that are not there: {listing(absent)}. Restore them, or unpack it again."
            )

    def k_shot(self, shots: int, seed: int) -> "Split":
        """`shots` random images of each class. For one seed, fewer shots give a subset of more."""
        self.require_images(shots, "data.shots asks for", "Lower --data.shots, or add training images.")
        rows = [
            row
            for label, members in enumerate(self.rows_by_class())
            for row in generator(seed, "shots", label).permutation(members)[:shots]
        ]
        return Split([self.paths[row] for row in rows], [self.labels[row] for row in rows], self.classes)


def warn_if_partial(title: str, found: tuple[int, int], published: tuple[int, int]) -> None:
    """Warn unless the (classes, images) that were found are those of the published benchmark."""
    if found != published:
        log.warning(
            f"This copy of {title} is partial or altered: it has {found[0]:,} classes and {found[1]:,} images, where "
            f"the benchmark has {published[0]:,} and {published[1]:,}. "
            "Its figures are not comparable with published ones."
        )
