"""Rows of frozen features, as every method on frozen encoders takes them."""

from typing import NamedTuple

import torch
from torch import Tensor


class Features(NamedTuple):
    """N images as the encoders and the zero-shot classifier see them.

    Attributes:
        encoded: One [N, D_e] matrix an encoder.
        prior: Zero-shot scores [N, C], or None.
    """

    encoded: tuple[Tensor, ...]
    prior: Tensor | None = None

    @property
    def rows(self) -> int:
        return len(self.encoded[0])

    def select(self, rows: Tensor | slice) -> "Features":
        return Features(tuple(x[rows] for x in self.encoded), None if self.prior is None else self.prior[rows])

    def to(self, target: torch.device | torch.dtype) -> "Features":
        return Features(
            tuple(x.to(target) for x in self.encoded), None if self.prior is None else self.prior.to(target)
        )


class Examples(NamedTuple):
    """Labelled features.

    Attributes:
        features: N rows.
        labels: Class numbers, [N].
        classes: C.
    """

    features: Features
    labels: Tensor
    classes: int

    def select(self, rows: Tensor | slice) -> "Examples":
        return Examples(self.features.select(rows), self.labels[rows], self.classes)

    def to(self, device: torch.device) -> "Examples":
        return Examples(self.features.to(device), self.labels.to(device), self.classes)

    def counts(self) -> Tensor:
        """The number of rows of each class, [C]."""
        return torch.bincount(self.labels, minlength=self.classes)

    def one_hot(self) -> Tensor:
        """The labels as [N, C], in the features' type."""
        return torch.nn.functional.one_hot(self.labels, self.classes).to(self.features.encoded[0].dtype)
