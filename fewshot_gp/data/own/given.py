"""Reading the labelled images that a caller passes in Python, to fit a model or to add to a fitted one."""

import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from fewshot_gp._util.files import Place, as_paths
from fewshot_gp._util.text import composed
from fewshot_gp.data.folders import ImageInput, as_items
from fewshot_gp.data.image_set import ImageSet
from fewshot_gp.data.outliers import UNKNOWN, match_classes
from fewshot_gp.data.own.images import Admit, split_for_training
from fewshot_gp.data.own.joining import joined, read_listings
from fewshot_gp.data.own.layouts import Classes, Listing, tidied, without_masks
from fewshot_gp.data.screening import Screen
from fewshot_gp.errors import FewShotError, listing
from fewshot_gp.images.reading import HeldImage, is_image
from fewshot_gp.models.inputs import as_labels

log = logging.getLogger(__name__)

LabelledImages = Place | Sequence[Place] | Mapping[str, ImageInput | Iterable[ImageInput]]


def read_labelled(
    source: LabelledImages | None, screen: Screen, known_classes: Sequence[str] = (), admit: Admit | None = None
) -> ImageSet:
    """Read and check training images, as the train command does.

    Args:
        source: Class folders or a label file, a list of such, or a mapping from labels to images.
        screen: Checks that the images are readable.
        known_classes: The classes that the model has already. A label that matches one takes its spelling.
        admit: Refuses too many images before they are decoded.

    Returns:
        The readable images without their copies. Its classes are only those that have an image.
    """
    places = _places(source)
    found = _read_places(places, known_classes) if places else _read_mapping(source)
    given = found.stages["train"]
    classes = Classes()
    for (name, paths), match in zip(given.items(), match_classes(list(given), known_classes), strict=True):
        spelling = name if match == UNKNOWN or name in known_classes else known_classes[match]
        classes.setdefault(spelling, []).extend(paths)
    place = " + ".join(map(str, places)) or "The labelled set"
    splits = split_for_training(found._replace(stages={"train": classes}), place, screen, admit, known_classes)
    return splits.stages["train"]


def without_learnt(images: ImageSet, learnt: set[tuple[str, str]], screen: Screen) -> ImageSet:
    """Leave out the images that a model has learnt already, under the same label.

    Args:
        images: Screened images.
        learnt: The digest of the pixels, and the label, of each image that the model has.
        screen: Works out the digests by which an older model may know an image.
    """
    if not learnt:
        return images
    rows = []
    for row, (image, found, target) in enumerate(zip(images.images, images.hashes, images.targets, strict=True)):
        label = images.classes[target]
        if (found.digest, label) not in learnt and (screen.uncorrected_digest(image), label) not in learnt:
            rows.append(row)
    if len(rows) < len(images):
        log.info(f"The model has {len(images) - len(rows):,} of these images already.")
    digests = {digest for digest, _ in learnt}
    relabelled = [images.images[row] for row in rows if images.hashes[row].digest in digests]
    if relabelled:
        log.warning(f"The model has {listing(relabelled, 3)} under another label too. To relabel an image, fit again.")
    return images.select(rows)


def _places(source: LabelledImages | None) -> list[Path]:
    """Return the folders and label files that `source` names. A mapping, or a list of images, names none."""
    if isinstance(source, str | os.PathLike):
        return as_paths(source)
    if not isinstance(source, list | tuple) or not all(isinstance(item, str | os.PathLike) for item in source):
        return []
    paths = as_paths(source)
    return [] if any(map(is_image, paths)) else paths


def _read_places(places: list[Path], classes: Sequence[str]) -> Listing:
    listings = read_listings(places, classes)
    for place, found in listings.items():
        if "train" not in found.stages:
            raise FewShotError(f"{place} has no training images, only {listing(list(found.stages))}.")
        if len(found.stages) > 1:
            log.info(f"Only the training split of {place} is used.")
    return joined(list(listings.values()))


def _read_mapping(source: LabelledImages | None) -> Listing:
    """List the images of a mapping from labels to images, all as training images."""
    if not isinstance(source, Mapping):
        raise FewShotError(
            'Give class folders, a label file, a mapping such as {"cat": ["a.jpg", "b.jpg"]}, or images and labels.'
        )
    classes: dict[str, list[Any]] = {}
    for name, places in source.items():
        items = list(as_items(places))
        if not items:
            raise FewShotError(f"Give the class {name} some images.")
        label = composed(str(name))
        own = classes.setdefault(label, [])
        own += held(items, label, len(own))
    return tidied(without_masks(Listing({"train": classes}, [])))


def held(items: Sequence[Any], kind: str, first: int = 0) -> list[Any]:
    """Name the `items` that are in memory, for messages and the saved model, by their `kind` and from `first` on."""
    return [
        item if isinstance(item, Path) else HeldImage(getattr(item, "content", item), f"{kind}, image {n} in memory")
        for n, item in enumerate(items, first)
    ]


def by_label(images: Iterable[ImageInput], labels: Iterable[Any]) -> dict[str, list[Any]]:
    """Return a mapping from each label to its images, given N `images` and their N `labels`."""
    if isinstance(images, str | os.PathLike | Mapping) or not isinstance(images, Iterable):
        raise FewShotError("With labels, give a list or an array that has one image for each.")
    images = list(images)
    if isinstance(labels, list | tuple) and any(isinstance(x, list | tuple | set) and len(x) != 1 for x in labels):
        raise FewShotError("Some images have several labels, or none. For that, use ImageClassifier(multi_label=True).")
    names = as_labels(labels).tolist()
    classes: dict[str, list[Any]] = {}
    if len(images) != len(names):
        raise FewShotError(f"There are {len(images):,} images, but {len(names):,} labels.")
    for image, name in zip(images, names, strict=True):
        classes.setdefault(str(name), []).append(image)
    return classes
