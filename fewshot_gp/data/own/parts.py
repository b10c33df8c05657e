"""Listing images of good and defective parts: a folder of good images, MVTec AD's layout, or a label file."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from fewshot_gp.data.folders import as_items, images_in, images_under, subfolders
from fewshot_gp.data.image_set import ImageSet, plain_name
from fewshot_gp.data.own import label_table
from fewshot_gp.data.own.duplicates import CONFLICT, without_copies
from fewshot_gp.data.own.given import held
from fewshot_gp.data.own.layouts import read_listing
from fewshot_gp.data.own.masks import is_mask_folder
from fewshot_gp.data.own.split_names import split_name
from fewshot_gp.data.screening import Screen
from fewshot_gp.errors import FewShotError, listing

log = logging.getLogger(__name__)

GOOD = "good"
BAD = "defective"
_GOOD_NAMES = (GOOD, "ok", "okay", "normal", "pass", "passed", "nominal", "healthy", "no defect", "non defective")
_BAD_NAMES = (
    *(BAD, "bad", "defect", "defects", "ng", "nok", "not ok", "fail", "failed", "faulty", "broken", "damaged"),
    *("reject", "rejects", "anomaly", "anomalies", "anomalous", "abnormal"),
)
_MASK_FOLDER = "ground truth"


def _name(text: str) -> str:
    return plain_name(text.replace("-", " "))


@dataclass(frozen=True)
class Parts:
    """Images of parts, before they are checked.

    Attributes:
        good: The images without a defect.
        bad: Those with one.
        groups: The group of each image that has one, such as the part that it shows.
        masks: For a bad image that has one, the file whose pixels are not black where the defect is.
    """

    good: Sequence[Any] = ()
    bad: Sequence[Any] = ()
    groups: Mapping[Any, str] = field(default_factory=dict)
    masks: Mapping[Path, Path] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.good) + len(self.bad)

    def __add__(self, other: Self) -> "Parts":
        groups, masks = {**self.groups, **other.groups}, {**self.masks, **other.masks}
        return Parts([*self.good, *other.good], [*self.bad, *other.bad], groups, masks)


def find_parts(place: Path) -> dict[str, Parts]:
    """List the good and the bad images in a folder or a label file.

    Images are good unless they lie beside a folder called `good`, or in one with a name such as `bad`. A folder `test`
    holds the test images, and `ground_truth` beside it their masks.

    Args:
        place: The folder or the file.

    Returns:
        The images under `train`, and any under `test`.
    """
    if not place.is_dir():
        return _from_table(place)
    folders = _with_images(place)
    splits = {folder: name.stage for folder in folders if (name := split_name(folder.name)) and not name.rest}
    if not splits:
        products = [folder for folder in folders if any(split_name(inner.name) for inner in _with_images(folder))]
        if len(products) == len(folders) == 1:
            return find_parts(products[0])
        if products:
            raise FewShotError(f"{listing(products, 3)} have splits of their own. Give the folder of one product.")
        return {"train": _in_folders(place, folders)}
    stages = {"train": Parts()}
    others = [folder for folder in folders if folder not in splits]
    if "train" not in splits.values():
        stages["train"] = _in_folders(place, others)
    elif beside := [*others, *images_in(place)]:
        log.warning(f"Left out, as they lie beside the splits: {listing(beside, 3)}.")
    for folder, stage in splits.items():
        if stage == "val" and "test" in splits.values():
            log.info(f"{folder} is not used, since the threshold comes from the training images.")
            continue
        key = "train" if stage == "train" else "test"
        stages[key] = stages.get(key, Parts()) + _in_folders(folder, _with_images(folder), is_tested=key == "test")
    return stages


def tested_parts(place: Path) -> Parts:
    """Return the images to test on in the folder or label file `place`: its test split, or else all of them."""
    stages = find_parts(place)
    if "test" in stages:
        return stages["test"]
    return _in_folders(place, _with_images(place), is_tested=True) if place.is_dir() else stages["train"]


def given_parts(good: Any, bad: Any, groups: Iterable[Any] | None) -> Parts:
    """List the images that a caller passes in Python.

    Args:
        good: An image, a folder or a label file, or a list of them. None stands for none.
        bad: An image or a folder, or a list of them, all of which are defective.
        groups: One name for each good image, if `good` is a list of images.
    """
    found = Parts(bad=held([] if bad is None else list(as_items(bad)), BAD))
    sources = good if isinstance(good, list | tuple) else [] if good is None else [good]
    images: list[Any] = []
    for source in sources:
        path = Path(source).expanduser() if isinstance(source, str | Path) else None
        if path is not None and (path.is_dir() or not path.exists() or path.suffix.lower() in label_table.SUFFIXES):
            found += find_parts(path)["train"]
        else:
            images += as_items(source)
    images = held(images, GOOD)
    names = [] if groups is None else list(groups)
    if groups is not None and (found.good or len(names) != len(images)):
        raise FewShotError("With groups, give a list of good images, and the name of one group for each.")
    named = {image: str(name) for image, name in zip(images, names, strict=False) if name is not None}
    return found + Parts(images, groups=named)


def screened(stages: Mapping[str, Parts], screen: Screen) -> dict[str, ImageSet]:
    """Read every image once, and leave out exact copies.

    Args:
        stages: The images under `train`, `test` or both.
        screen: Checks that the images are readable.

    Returns:
        Each stage's images, in the order of their pixels' digests, with the classes `GOOD` and `BAD`.
    """
    by_class = {
        stage: {name: list(images) for name, images in ((GOOD, parts.good), (BAD, parts.bad)) if images}
        for stage, parts in stages.items()
    }
    found = without_copies(by_class, screen)
    if both := [finding.path for finding in found.duplicates if finding.kind == CONFLICT]:
        raise FewShotError(f"These images are given both as good and as defective: {listing(both)}. Choose one.")
    sets = {}
    for stage, classes in found.stages.items():
        images = ImageSet.from_lists([classes.get(GOOD, []), classes.get(BAD, [])], [GOOD, BAD])
        groups = [stages[stage].groups.get(image) for image in images.images]
        sets[stage] = replace(images, groups=groups, hashes=[found.hashes[image] for image in images.images])
    return sets


def _with_images(root: Path) -> list[Path]:
    """Return the folders in `root` that hold images other than masks."""
    folders = [folder for folder in subfolders(root) if any(images_under(folder))]
    return [folder for folder in folders if _name(folder.name) != _MASK_FOLDER and not is_mask_folder(folder)]


def _in_folders(root: Path, folders: Sequence[Path], is_tested: bool = False) -> Parts:
    """Sort the images that lie in `root` itself, or under its `folders`, into good and bad ones."""
    loose = images_in(root)
    bad = [folder for folder in folders if _name(folder.name) in _BAD_NAMES]
    if any(_name(folder.name) in _GOOD_NAMES for folder in folders):
        bad = [folder for folder in folders if _name(folder.name) not in _GOOD_NAMES]
        if loose:
            raise FewShotError(f"{listing(loose, 3)} lie beside the folder of good images. Move them into a folder.")
    elif is_tested and _name(root.name) not in _GOOD_NAMES and (loose or len(bad) < len(folders)):
        raise FewShotError(
            f"{root} does not say which test images are good. Put them into a folder called good, "
            "and the defective ones into folders of any other names beside it."
        )
    elif _name(root.name) in _BAD_NAMES:
        raise FewShotError(f"{root} is named like defective images, but good ones are expected here.")
    found = Parts(loose)
    for folder in folders:
        if folder in bad:
            found += Parts(bad=_photographs(folder), masks=_masks_of(folder))
        elif (folder / "rgb").is_dir():
            found += Parts(_photographs(folder))
        else:  # It may hold folders of good and of bad images in turn.
            found += _in_folders(folder, _with_images(folder))
    return found


def _photographs(folder: Path) -> list[Path]:
    """Return the images under a folder. Of MVTec 3D-AD's `rgb`, `xyz` and `gt`, only the first are photographs."""
    return list(images_under(folder / "rgb" if (folder / "rgb").is_dir() else folder))


def _masks_of(defects: Path) -> dict[Path, Path]:
    """Return the mask of each image in a folder of `defects` that has one, where MVTec's layouts put it."""
    beside_the_split = [x for x in subfolders(defects.absolute().parent.parent) if _name(x.name) == _MASK_FOLDER]
    folders = [folder for folder in (defects / "gt", *(x / defects.name for x in beside_the_split)) if folder.is_dir()]
    by_stem = {mask.stem.removesuffix("_mask"): mask for folder in folders for mask in images_in(folder)}
    return {image: by_stem[image.stem] for image in _photographs(defects) if image.stem in by_stem}


def _from_table(file: Path) -> dict[str, Parts]:
    """List the images of a label file, in which every label but `good` and its synonyms is a defect."""
    found = read_listing(file, [GOOD, BAD])
    for note in found.notes:
        log.warning(note)
    names = [_name(name) for name in found.merged()]
    if not any(name in _GOOD_NAMES for name in names) and not all(name in _BAD_NAMES for name in names):
        raise FewShotError(f"{file} has the labels {listing(names)}. Call the images without a defect {GOOD}.")
    stages = {"train": Parts()}
    for stage, classes in found.stages.items():
        if stage != "val" or "test" not in found.stages:
            good = [path for name, paths in classes.items() if _name(name) in _GOOD_NAMES for path in paths]
            bad = [path for name, paths in classes.items() if _name(name) not in _GOOD_NAMES for path in paths]
            stages["train" if stage == "train" else "test"] = Parts(good, bad, found.groups)
    return stages
