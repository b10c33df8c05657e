"""Estimating the classes' shares among image files, with or without the labels of a random sample."""

import logging
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fewshot_gp._util.files import as_paths
from fewshot_gp._util.progress import progress
from fewshot_gp.api.image_model import ImageModel
from fewshot_gp.api.shares import Shares
from fewshot_gp.data.folders import ImageInput, as_items
from fewshot_gp.data.outliers import UNKNOWN, match_classes
from fewshot_gp.data.own.joining import joined, read_listings
from fewshot_gp.errors import FewShotError, listing

log = logging.getLogger(__name__)

Labels = Mapping[Path | int, str]
"""The labels of a random sample, by an image's resolved path or by its position."""


class Counted(NamedTuple):
    """The shares among some images, and the readable files among them that have no label."""

    shares: Shares
    unlabelled: list[Path]


def read_sample(labels: Any, classes: list[str]) -> Labels:
    """Return a sample's `labels`, from label files or from a mapping, spelt as a model's `classes` are."""
    if labels is None:
        return {}
    if isinstance(labels, Mapping):
        pairs = list(labels.items())
    else:
        found = joined(list(read_listings(as_paths(labels), classes).values()))
        for note in found.notes:
            log.warning(note)
        pairs = [(path, name) for name, paths in found.merged().items() for path in paths]
    names = list({str(name) for _, name in pairs} - set(classes))
    spelt = {name: classes[n] for name, n in zip(names, match_classes(names, classes), strict=True) if n != UNKNOWN}
    return {
        Path(key).expanduser().resolve() if isinstance(key, str | os.PathLike) else int(key): spelt.get(name, str(name))
        for key, name in pairs
    }


def count_classes(model: ImageModel, images: ImageInput | Iterable[ImageInput], labels: Labels, cache: bool) -> Counted:
    """Estimate each class's share of some images. Unreadable ones are left out, with a warning.

    Args:
        model: The classifier.
        images: An image or a folder, or any iterable of them.
        labels: Labels of a random sample. Those of other images are ignored.
        cache: Whether the files' features are looked for in the cache, and kept there.
    """
    head = model.head
    parts = [np.zeros((0, len(head.classes)))]
    known: dict[int, str] = {}
    unlabelled: list[Path] = []
    unreadable: list[Any] = []
    rows = 0
    shift = head.shift_test()
    for batch in progress("Counting", "batch", model.encode(as_items(images), cache)):
        for item, error in zip(batch.items, batch.errors, strict=True):
            if error is not None:
                unreadable.append(item)
                continue
            label = labels.get(rows + len(unreadable))
            if labels and isinstance(item, Path):
                label = labels.get(item.resolve(), label)
            if label is not None:
                known[rows] = label
            elif isinstance(item, Path):
                unlabelled.append(item)
            rows += 1
        if batch.encoded:
            found = head.judge([features.to(model.options.device) for features in batch.encoded])
            parts.append(found.probabilities.cpu().numpy())
            if found.variance is not None and head.held_out.variance is not None:
                shift.add(head.held_out.variance.rank(found.variance).tolist())
    if unreadable:
        log.warning(f"{len(unreadable):,} images cannot be read, and are not counted: {listing(unreadable, 3)}.")
    if not known and shift.is_shifted:
        log.warning(
            "These images look unlike the training images, so the intervals may not hold. Label a random sample."
        )
    return Counted(Shares.of(head.classes, np.concatenate(parts), head.reliability(), known), unlabelled)


def require_labels_used(labels: Labels, used: int) -> None:
    """Refuse a sample's `labels` if none of them was `used`, and warn if only some were."""
    if labels and not used:
        raise FewShotError(f"None of the labelled images, such as {next(iter(labels))}, is among those to count.")
    if used < len(labels):
        log.warning(f"{len(labels) - used:,} of the labelled images are not among those to count, and are not used.")
