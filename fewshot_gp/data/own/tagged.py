"""Listing and checking images that may each have any number of labels."""

import logging
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fewshot_gp._util.files import as_paths
from fewshot_gp._util.text import composed, lookalikes
from fewshot_gp.data.folders import as_items
from fewshot_gp.data.image_set import ImageSet, plain_name
from fewshot_gp.data.outliers import UNKNOWN, match_classes
from fewshot_gp.data.own import label_table, layouts
from fewshot_gp.data.own.columns import BITS
from fewshot_gp.data.own.given import held
from fewshot_gp.data.own.tag_table import Tags, read_tag_rows
from fewshot_gp.data.screening import Screen
from fewshot_gp.errors import FewShotError
from fewshot_gp.images.reading import is_image

log = logging.getLogger(__name__)

_WITHOUT_LABELS = ("none", "nothing")  # The names of a folder whose images have no label.


@dataclass
class TagListing:
    """Images with their tags, before they are checked.

    Attributes:
        tags: What is known of each image's labels.
        groups: The group of each image that has one.
    """

    tags: dict[Any, Tags] = field(default_factory=dict)
    groups: dict[Any, str] = field(default_factory=dict)

    def add(self, image: Any, tags: Tags, group: str | None = None) -> None:
        """Note the `tags` and any `group` of an `image`, which may have others already."""
        self.tags[image] = self.tags[image].joined(tags, image) if image in self.tags else tags
        if group:
            self.groups[image] = group

    @classmethod
    def joined(cls, listings: Iterable["TagListing"]) -> "TagListing":
        """Return the images of all the `listings` as one."""
        whole = cls()
        for found in listings:
            for image, tags in found.tags.items():
                whole.add(image, tags, found.groups.get(image))
        return whole


class TaggedImages(NamedTuple):
    """Readable and distinct `images`, in the order of their pixels' digests, with the `tags` of each."""

    images: ImageSet
    tags: Sequence[Tags]

    def labels(self) -> list[str]:
        """Return the labels of which anything is said, sorted."""
        return sorted({name for tags in self.tags for name in tags.present | (tags.absent or frozenset())})

    def targets(self, labels: Sequence[str]) -> Tensor:
        """Return 1, 0 or NaN for each of the N images and C `labels`, [N, C]."""
        rows = [[tags.target(label) for label in labels] for tags in self.tags]
        return torch.tensor(rows, dtype=torch.float32).view(len(self.tags), len(labels))

    def select(self, rows: Sequence[int]) -> "TaggedImages":
        """Return the images at the positions `rows`."""
        return TaggedImages(self.images.select(rows), [self.tags[row] for row in rows])


def find_tagged(place: Path, known: Collection[str] = ()) -> dict[str, TagListing]:
    """List the images of a label file, an export's folder, or class folders, under `train` and `test`.

    Validation images are tested on if there are no test images, and otherwise not used.

    Args:
        place: The file or the folder.
        known: The labels that are known already, such as a model's.
    """
    notes: list[str] = []
    stages: dict[str, TagListing] = {}
    is_table = place.is_file() and place.suffix.lower() in label_table.SUFFIXES
    files = {place: ""} if is_table else layouts.label_files_by_stage(place)
    for file, folder_stage in files.items():
        rows, tags = zip(*read_tag_rows(file, known, notes), strict=True)
        for row, own, (stage, path) in zip(rows, tags, layouts.locate_rows(rows, file), strict=True):
            stages.setdefault(folder_stage or stage or "train", TagListing()).add(path, own, row.group)
    if not files:
        found = layouts.read_listing(place, known)
        notes += found.notes
        stages = {stage: _of_classes(classes, known) for stage, classes in found.stages.items()}
    for note in notes:
        log.warning(note)
    if "val" in stages:
        stages.setdefault("test", stages.pop("val"))
    return stages


def given_tagged(images: Any, labels: Any, known: Collection[str] = ()) -> TagListing:
    """List the training images that a caller passes in Python.

    Args:
        images: Label files or folders, a mapping from labels to images, or with `labels` a list of images.
        labels: For each image, a list of its labels, or a mapping from labels to whether it has them. Or None.
        known: The labels that are known already, such as a model's.
    """
    if labels is not None:
        return _of_pairs(images, labels)
    if isinstance(images, Mapping):
        classes = {composed(str(name)): list(as_items(own)) for name, own in images.items()}
        return _of_classes({name: held(items, name) for name, items in classes.items()}, known)
    sources = images if isinstance(images, list | tuple) else [images]
    if not all(isinstance(x, str | os.PathLike) for x in sources) or any(map(is_image, as_paths(sources))):
        raise FewShotError('Give a label file, class folders, or images with a list of labels for each: [["cat"], []].')
    found = {place: find_tagged(place, known) for place in as_paths(sources)}
    for place, stages in found.items():
        if "train" not in stages:
            raise FewShotError(f"{place} has no training images.")
    return TagListing.joined(stages["train"] for stages in found.values())


def screened_tags(found: TagListing, screen: Screen, known: Sequence[str] = ()) -> TaggedImages:
    """Read every image once, and join the tags of exact copies, such as one image in two class folders.

    Args:
        found: The images.
        screen: Checks that they are readable.
        known: A model's labels. A label that matches one takes its spelling.
    """
    hashes = screen.readable(found.tags)
    names = sorted({name for tags in found.tags.values() for name in tags.present | (tags.absent or frozenset())})
    matches = zip(names, match_classes(names, known), strict=True)
    spelt = {name: name if match == UNKNOWN or name in known else known[match] for name, match in matches}
    for note in lookalikes(set(spelt.values())):
        log.warning(note)
    originals: dict[str, Any] = {}
    distinct = TagListing()
    for image in sorted(hashes, key=lambda image: (hashes[image].digest, str(image))):
        present, absent = found.tags[image]
        tags = Tags(frozenset(map(spelt.__getitem__, present)), absent and frozenset(map(spelt.__getitem__, absent)))
        distinct.add(originals.setdefault(hashes[image].digest, image), tags, found.groups.get(image))
    kept = list(distinct.tags)
    groups = [distinct.groups.get(image) for image in kept]
    images = ImageSet(kept, [0] * len(kept), [""], groups=groups, hashes=[hashes[image] for image in kept])
    return TaggedImages(images, list(distinct.tags.values()))


def _of_classes(classes: Mapping[str, Sequence[Any]], known: Collection[str]) -> TagListing:
    found = TagListing()
    for name, images in classes.items():
        is_label = name in known or plain_name(name) not in _WITHOUT_LABELS
        for image in images:
            found.add(image, Tags(frozenset([name] if is_label else [])))
    return found


def _of_pairs(images: Any, labels: Any) -> TagListing:
    if isinstance(images, str | os.PathLike | Mapping) or not isinstance(images, Iterable):
        raise FewShotError("With labels, give a list or an array that has one image for each.")
    items = held([item for image in images for item in as_items(image)], "a labelled set")
    lists = labels.to_dict("records") if hasattr(labels, "columns") else list(labels)
    if len(items) != len(lists):
        raise FewShotError(f"There are {len(items):,} images, but {len(lists):,} lists of labels.")
    found = TagListing()
    for item, own in zip(items, lists, strict=True):
        found.add(item, _as_tags(own))
    return found


def _as_tags(labels: Any) -> Tags:
    if isinstance(labels, Mapping):
        values = {composed(str(name)): value for name, value in labels.items()}
        return Tags(*(frozenset(name for name, x in values.items() if x == wanted) for wanted in (1, 0)))
    if isinstance(labels, str) or not isinstance(labels, Iterable):
        raise FewShotError(f'Give each image a list of labels, such as ["cat", "dog"] or [], and not {labels!r}.')
    names = [composed(str(name)) for name in (labels.tolist() if hasattr(labels, "tolist") else labels)]
    if len(set(names)) < len(names) and set(names) <= BITS.keys() | {"True", "False"}:
        raise FewShotError('A row of 0 and 1 names no labels. Give a DataFrame, or mappings such as {"cat": 1}.')
    return Tags(frozenset(names))
