"""A classifier's labelled images, to which more can be added."""

import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from fewshot_gp._util.text import composed
from fewshot_gp.api.embedding import as_items
from fewshot_gp.data.outliers import UNKNOWN, match_classes
from fewshot_gp.data.own.images import Screened
from fewshot_gp.data.own.layouts import Classes, read_listing
from fewshot_gp.data.own.screening import Screen
from fewshot_gp.errors import FewShotError, listing
from fewshot_gp.records import ImageRecord

log = logging.getLogger(__name__)

Place = str | os.PathLike[str]
LabelledImages = Place | Mapping[str, Place | Iterable[Place]]


class NewImage(NamedTuple):
    path: Path
    label: str
    record: ImageRecord


class Rows(NamedTuple):
    """N labelled images. `labels` are positions in `classes`, and `encoded` has one [N, D] an encoder."""

    classes: Sequence[str] = ()
    labels: Sequence[int] = ()
    images: Sequence[ImageRecord] = ()
    encoded: Sequence[Tensor] = ()

    def new_in(self, source: LabelledImages, screen: Screen) -> list[NewImage]:
        """The readable images of `source` that are not here yet, under the spelling of any class that is."""
        given, classes = _read(source), Classes()
        for (name, paths), label in zip(given.items(), match_classes(list(given), self.classes), strict=True):
            known = name if label == UNKNOWN or name in self.classes else self.classes[label]
            classes.setdefault(known, []).extend(paths)
        screened = Screened({"train": classes}, screen)
        found = [
            NewImage(path, name, ImageRecord(str(path), screened.hashes[path].digest))
            for name, paths in screened.stages["train"].items()
            for path in paths
        ]
        had = {(image.pixels_sha256, self.classes[n]) for image, n in zip(self.images, self.labels, strict=True)}
        new = [image for image in found if (image.record.pixels_sha256, image.label) not in had]
        if len(new) < len(found):
            log.info(f"The model has {len(found) - len(new):,} of these images already.")
        digests = {digest for digest, _ in had}
        if twice := [image.path for image in new if image.record.pixels_sha256 in digests]:
            log.warning(f"The model has {listing(twice, 3)} under another label too. To relabel an image, fit again.")
        return new

    def extended(self, new: Sequence[NewImage], encoded: Sequence[Tensor]) -> "Rows":
        """In the order that they would have had if all had come at once."""
        names = [*self.classes, *sorted({image.label for image in new} - set(self.classes))]
        order = sorted(range(len(names)), key=names.__getitem__)
        position, old = (
            {names[before]: after for after, before in enumerate(order)},
            {n: k for k, n in enumerate(order)},
        )
        labels = [old[label] for label in self.labels] + [position[image.label] for image in new]
        images = [*self.images, *(image.record for image in new)]
        rows = sorted(range(len(labels)), key=lambda row: (labels[row], images[row].pixels_sha256 or ""))
        if self.encoded:
            encoded = [torch.cat([before, x.to(before)]) for before, x in zip(self.encoded, encoded, strict=True)]
        return Rows(sorted(names), [labels[n] for n in rows], [images[n] for n in rows], [x[rows] for x in encoded])


def _read(source: LabelledImages) -> Classes:
    if isinstance(source, str | os.PathLike):
        stages, notes = read_listing(Path(source).expanduser())
        for note in notes:
            log.warning(note)
        if "train" not in stages:
            raise FewShotError(f"{source} has no training images, only {listing(list(stages))}.")
        if len(stages) > 1:
            log.info(f"Only the training split of {source} is used.")
        return stages["train"]
    if not isinstance(source, Mapping):
        raise FewShotError('Give class folders, a CSV file, or a mapping such as {"cat": ["a.jpg", "b.jpg"]}.')
    classes = Classes()
    for name, places in source.items():
        items = list(as_items(places))
        if not items or len(paths := [item for item in items if isinstance(item, Path)]) < len(items):
            raise FewShotError(f"Give the class {name} some images, as files or folders.")
        classes.setdefault(composed(str(name)), []).extend(paths)
    return classes
