"""The records that pass between layers: features and episodes go into a model, and predictions come out.

A row is one image. In shapes, N and M count rows, C classes and D features. `D_e` is the width of encoder `e`.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn


class Features(NamedTuple):
    """The features of N images, and their zero-shot scores.

    Attributes:
        encoded: One [N, D_e] matrix for each encoder.
        prior: The zero-shot classifier's scores, [N, C], or None.
    """

    encoded: tuple[Tensor, ...]
    prior: Tensor | None = None

    @staticmethod
    def with_prior(encoded: Sequence[Tensor], encoder: int | None, text_embeddings: Tensor | None) -> "Features":
        """Build features whose zero-shot scores are the cosines between image features and text embeddings.

        Args:
            encoded: One [N, D_e] matrix for each encoder.
            encoder: The position in `encoded` of the encoder that matches the text embeddings, or None.
            text_embeddings: A unit-length embedding of each class, [C, D_e], or None.

        Returns:
            The features. They have no prior if `encoder` or `text_embeddings` is None.
        """
        if encoder is None or text_embeddings is None:
            return Features(tuple(encoded))
        rows = nn.functional.normalize(encoded[encoder], dim=-1)
        return Features(tuple(encoded), rows @ text_embeddings.to(rows).mT)

    @property
    def rows(self) -> int:
        """The number of images, N."""
        return len(self.encoded[0])

    def select(self, rows: Tensor | slice) -> "Features":
        """Return the features of the given `rows`, which are indices, a mask or a slice."""
        return Features(tuple(x[rows] for x in self.encoded), None if self.prior is None else self.prior[rows])

    def to(self, target: torch.device | torch.dtype) -> "Features":
        """Return the features moved to the device `target`, or converted to the type `target`."""
        prior = None if self.prior is None else self.prior.to(target)
        return Features(tuple(x.to(target) for x in self.encoded), prior)


class Examples(NamedTuple):
    """The features of N images, with their labels.

    Attributes:
        features: The features.
        labels: Class numbers, [N].
        classes: The number of classes, C.
        synthetic: A mask [N] of the rows that are trained on but never held out, or None. They come last.
        groups: A group number for each row, [N], shared by rows that are not independent, such as one patient's
            images. None if all rows are independent.
        views: For each encoder, the features of V altered copies of each image, [N, V, D_e], in the order of
            `images.augmentations.AUGMENTATIONS`. V is 0 for an encoder that did not see them. None if none did.
        crops: The features [N, K, D_e] and zero-shot scores [N, K, C] of the K random crops that each row is the mean
            of. None unless a baseline is fitted with `data.train_crops`.
    """

    features: Features
    labels: Tensor
    classes: int
    synthetic: Tensor | None = None
    groups: Tensor | None = None
    views: tuple[Tensor, ...] | None = None
    crops: Features | None = None

    def select(self, rows: Tensor | slice) -> "Examples":
        """Return the examples in the given `rows`, which are indices, a mask or a slice."""
        synthetic = None if self.synthetic is None else self.synthetic[rows]
        groups = None if self.groups is None else self.groups[rows]
        views = None if self.views is None else tuple(x[rows] for x in self.views)
        crops = None if self.crops is None else self.crops.select(rows)
        return Examples(self.features.select(rows), self.labels[rows], self.classes, synthetic, groups, views, crops)

    def with_every_crop(self) -> "Examples":
        """Return a row for each of the K crops of each image, so N · K rows. Without `crops`, nothing changes."""
        if self.crops is None:
            return self
        encoded = tuple(x.flatten(0, 1) for x in self.crops.encoded)
        prior = None if self.crops.prior is None else self.crops.prior.flatten(0, 1)
        labels = self.labels.repeat_interleave(self.crops.encoded[0].shape[1])
        return Examples(Features(encoded, prior), labels, self.classes)

    def with_one_crop(self, random: np.random.Generator) -> "Examples":
        """Return a row for one crop of each image, which `random` chooses. Without `crops`, nothing changes."""
        if self.crops is None:
            return self
        images, count = self.crops.encoded[0].shape[:2]
        rows = count * np.arange(images) + random.integers(count, size=images)
        return self.with_every_crop().select(self.labels.new_tensor(rows))

    def to(self, device: torch.device, dtype: torch.dtype) -> "Examples":
        """Return the examples on another device, with their features in another type.

        Args:
            device: Where all tensors go.
            dtype: The type of the features and the zero-shot scores.
        """
        synthetic = None if self.synthetic is None else self.synthetic.to(device)
        groups = None if self.groups is None else self.groups.to(device)
        views = None if self.views is None else tuple(x.to(device, dtype) for x in self.views)
        features = self.features.to(device).to(dtype)
        crops = None if self.crops is None else self.crops.to(device).to(dtype)
        return Examples(features, self.labels.to(device), self.classes, synthetic, groups, views, crops)

    def group_numbers(self) -> Tensor:
        """Return each row's group [N], numbered from 0 without gaps. Without `groups`, each row is its own group."""
        if self.groups is None:
            return torch.arange(len(self.labels), device=self.labels.device)
        return self.groups.unique(return_inverse=True)[1]

    def independent(self) -> tuple[Tensor, Tensor]:
        """Find the K independent examples, where all rows with the same class and group count as one.

        Returns:
            The class of each independent example, [K], and the number of the example that each row belongs to, [N].
        """
        pairs, example = (self.group_numbers() * self.classes + self.labels).unique(return_inverse=True)
        return pairs % self.classes, example

    def row_weights(self) -> Tensor:
        """Return each row's weight [N]: one over the number of rows that have its class and group."""
        _, example = self.independent()
        return 1 / example.bincount()[example]

    def independent_counts(self) -> Tensor:
        """Return the number of independent examples in each class, [C], where a group counts once."""
        if self.groups is None:
            return self.counts()
        labels, _ = self.independent()
        return labels.bincount(minlength=self.classes)

    def real(self) -> Tensor:
        """Return a mask [N] of the rows that are not synthetic."""
        return torch.ones_like(self.labels, dtype=torch.bool) if self.synthetic is None else ~self.synthetic

    def distinct_rows(self) -> list[int]:
        """Return the indices of the rows that do not repeat an earlier row's label and exact features."""
        arrays = [x.cpu().numpy() for x in self.features.encoded]
        first_rows: dict[tuple[int, bytes], int] = {}
        for row, label in enumerate(self.labels.tolist()):
            digest = hashlib.sha256(b"".join(x[row].tobytes() for x in arrays)).digest()
            first_rows.setdefault((label, digest), row)
        return list(first_rows.values())

    def without_copies(self) -> "Examples":
        """Return the examples without the rows that repeat an earlier row's label and exact features."""
        rows = self.distinct_rows()
        return self if len(rows) == len(self.labels) else self.select(self.labels.new_tensor(rows))

    def counts(self) -> Tensor:
        """Return the number of rows in each class, [C]."""
        return torch.bincount(self.labels, minlength=self.classes)

    def one_hot(self) -> Tensor:
        """Return the labels as a one-hot matrix [N, C] of the features' type."""
        zeros = self.features.encoded[0].new_zeros(len(self.labels), self.classes)
        return zeros.scatter_(1, self.labels[:, None], 1)


def concatenate(first: Examples, second: Examples) -> Examples:
    """Join two sets of examples that have the same encoders and classes.

    Args:
        first: The examples that come first.
        second: The examples that follow. Their groups are renumbered, so that the two sets share none.

    Returns:
        The rows of both.
    """
    features = _stacked(first.features, second.features)
    crops = None if first.crops is None or second.crops is None else _stacked(first.crops, second.crops)
    synthetic = ~torch.cat([first.real(), second.real()])
    groups = torch.cat([first.group_numbers(), len(first.labels) + second.group_numbers()])
    grouped = first.groups is not None or second.groups is not None
    labels = torch.cat([first.labels, second.labels])
    return Examples(
        features, labels, first.classes, synthetic, groups if grouped else None, joined_views(first, second), crops
    )


def _stacked(first: Features, second: Features) -> Features:
    pairs = zip(first.encoded, second.encoded, strict=True)
    priors = [prior for prior in (first.prior, second.prior) if prior is not None]
    return Features(tuple(torch.cat(pair) for pair in pairs), torch.cat(priors) if priors else None)


def joined_views(first: Examples, second: Examples) -> tuple[Tensor, ...] | None:
    """Return the views of the rows of `first` and then of `second`, or None unless all those rows have views."""
    with_rows = [part.views for part in (first, second) if len(part.labels)]
    parts = [views for views in with_rows if views is not None]
    if not parts or len(parts) < len(with_rows):
        return None
    return tuple(torch.cat([x.to(own[0]) for x in own]) for own in zip(*parts, strict=True))


class Tasks(NamedTuple):
    """The features of a batch of B episodes, each with S labelled support images and M query images.

    Attributes:
        support: The support images' features, [B, S, D].
        support_labels: Their class numbers within the episode, [B, S].
        query: The query images' features, [B, M, D].
        ways: The number of classes in an episode, C.
    """

    support: Tensor
    support_labels: Tensor
    query: Tensor
    ways: int

    def support_targets(self) -> Tensor:
        """Return the support labels in one-hot form, [B, C, S]."""
        return nn.functional.one_hot(self.support_labels, self.ways).mT.to(self.support.dtype)

    def class_means(self) -> Tensor:
        """Return the mean of each class's support features, [B, C, D]."""
        members = self.support_targets()
        return members @ self.support / members.sum(-1, keepdim=True)

    def split(self, episodes: int) -> list["Tasks"]:
        """Split the batch into smaller ones, each with at most `episodes` episodes."""
        parts = (x.split(episodes) for x in (self.support, self.support_labels, self.query))
        return [Tasks(support, labels, query, self.ways) for support, labels, query in zip(*parts, strict=True)]

    def joined(self, query_labels: Tensor) -> tuple[Tensor, Tensor]:
        """Join each episode's support and query images into one labelled set, with the support first.

        Args:
            query_labels: The queries' class numbers, [B, M].

        Returns:
            The features [B, S + M, D] and the labels [B, S + M].
        """
        return torch.cat([self.support, self.query], 1), torch.cat([self.support_labels, query_labels], 1)


class Prediction(NamedTuple):
    """Predictions for M images over C classes. The label is the largest score.

    Attributes:
        scores: The method's own scale, such as a GP's posterior mean, [M, C].
        raw_probabilities: The method's confidence before calibration, [M, C]. Rows need not sum to 1.
        probabilities: Calibrated, float64 [M, C].
        uncertainty: A GP's posterior variance; for other methods, 1 − confidence. Float64 [M].
        item: The test item of each row: an image's number, or its episode's. [M].
    """

    scores: Tensor
    raw_probabilities: Tensor
    probabilities: Tensor
    uncertainty: Tensor
    item: Tensor


@dataclass(frozen=True)
class EncoderRecord:
    """The identity of a frozen encoder, as a saved model stores it.

    Attributes:
        name: The name that it is loaded by.
        weights_sha256: The hash of its weights, or None if the features came from a feature file.
        revision: The commit of the hub repository that it came from, if that is known.
        former_sha256: For an encoder that has been loaded, the hashes that older models may have. They are not saved.
    """

    name: str
    weights_sha256: str | None
    revision: str | None = None
    former_sha256: tuple[str, ...] = field(default=(), compare=False, repr=False)

    def accepts(self, found: "EncoderRecord") -> bool:
        """Return whether `found` is the same encoder: by the hash of its weights, or by name if neither has a hash."""
        if self.weights_sha256 is None:
            return found.weights_sha256 is None and found.name == self.name
        return self.weights_sha256 in (found.weights_sha256, *found.former_sha256)


@dataclass(frozen=True)
class ImageRecord:
    """What a saved model keeps of one training image. A benchmark's images have only a name.

    Attributes:
        name: Its path as it was given.
        pixels_sha256: The SHA-256 of its pixels.
        group: The group that it belongs to, if any.
        full_path: Its absolute path when it was learnt. Models before format 4 have none.
    """

    name: str
    pixels_sha256: str | None
    group: str | None = None
    full_path: str | None = None
