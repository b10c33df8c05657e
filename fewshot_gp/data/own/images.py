"""Checking a user's class folders and label files, and splitting their images for training and testing."""

import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from fewshot_gp._util.files import value_digest
from fewshot_gp._util.seeding import generator
from fewshot_gp.data.image_set import STAGES, ImageSet
from fewshot_gp.data.outliers import UNKNOWN, match_classes
from fewshot_gp.data.own.duplicates import Finding, Screened, find_near_copies, without_copies
from fewshot_gp.data.own.joining import joined, read_listings
from fewshot_gp.data.own.label_table import holds_predictions
from fewshot_gp.data.own.layouts import ONE_CLASS_ADVICE, Classes, Listing
from fewshot_gp.data.screening import Screen, content_key
from fewshot_gp.errors import FewShotError, listing, suggestion

log = logging.getLogger(__name__)

_HELD_OUT_CLASSES = 0.2

Admit = Callable[[Mapping[str, Classes]], None]
"""A function that gets the files by stage and class before any is decoded, and raises an error if they are too many."""


class Splits(NamedTuple):
    """A data set's images, ready to be encoded.

    Attributes:
        stages: The images of `train`, `val` and `test`. Any of them may be empty.
        duplicates: The copies among them, or None for a benchmark, which is not searched.
    """

    stages: Mapping[str, ImageSet]
    duplicates: Sequence[Finding] | None = None


@dataclass(frozen=True)
class OwnImages:
    """The places of a user's labelled images. Each is a folder of class folders, or a label file.

    Attributes:
        paths: The places of the labelled images, from the setting `data.path`.
        test_paths: The places of separate test images, from the setting `data.test_path`.
    """

    paths: Sequence[Path]
    test_paths: Sequence[Path] = ()

    def __post_init__(self) -> None:
        if not self.paths:
            raise FewShotError("Give your class folders, or a CSV file of path and label, as --data.path.")

    @property
    def title(self) -> str:
        """A short name for the data."""
        return " + ".join(path.resolve().name for path in self.paths)

    def content(self) -> str | None:
        """Return a digest of the files and their labels, or None if a place is missing, which loading then reports."""
        if not all(path.exists() for path in (*self.paths, *self.test_paths)):
            return None

        def key(path: Path) -> str:
            return (content_key(path) or b"").hex() + self._listing.groups.get(path, "")

        return value_digest(
            {
                stage: {name: sorted(map(key, paths)) for name, paths in classes.items()}
                for stage, classes in self._listing.stages.items()
            }
        )

    def for_training(self, screen: Screen, admit: Admit | None = None) -> Splits:
        """Return the images to fit a model on and to test it with. All stages have the training images' classes.

        Args:
            screen: Checks that the images are readable.
            admit: Refuses too many images before they are decoded.
        """
        found = self._listing
        if all(path.is_file() and holds_predictions(path) for path in self.paths):
            log.warning(
                f"Only the checked and corrected rows of {self._place} are learnt, and none of the images of the model "
                f"that wrote it. To keep those, run: fewshot-gp add MODEL {self._place} --out NEW_MODEL"
            )
        return split_for_training(found, self._place, screen, admit)

    def for_testing(self, screen: Screen, classes: Sequence[str]) -> Splits:
        """Return the images to test a fitted model on: the test split, or else all of them.

        Args:
            screen: Checks that the images are readable.
            classes: The model's classes, which the labels must be among.
        """
        found = self._read(classes)
        stages = _stages_by_image(found)
        tested = _renamed(stages.get("test") or stages["train"], classes, "test")
        screened = without_copies({"test": tested}, screen)
        return Splits(_image_sets(screened, classes, found.groups), screened.duplicates)

    def by_class(self, screen: Screen, ways: int, seed: int, trains: bool) -> Splits:
        """Return stages that have no class in common, for an episodic method.

        A stage that the user has not given takes a fifth of the training classes, and at least `ways` of them.

        Args:
            screen: Checks that the images are readable.
            ways: The number of classes in an episode.
            seed: Decides which classes are set aside.
            trains: Whether enough classes must be left to train on.
        """
        stages = _stages(self._listing)
        merged = self._listing.merged()
        if sum(map(len, stages.values())) > len(merged):
            if self.test_paths:
                raise FewShotError(
                    f"{self._place} and {listing(self.test_paths)} share classes, and an episodic method is tested on "
                    "new ones. Remove data.test_path, or use gp_folder.yaml."
                )
            log.warning(f"The splits of {self._place} share classes, so they are joined, and split again by class.")
            stages = {"train": merged}
        screened = without_copies(stages, screen)
        classes = {stage: dict(screened.stages.get(stage, {})) for stage in STAGES}
        pool = sorted(classes["train"])
        lacking = [stage for stage in ("test", "val") if not classes[stage]]
        needed = ways * (len(lacking) + trains)
        if len(pool) < needed:
            raise FewShotError(
                f"Too few classes: {ways}-way episodes need {needed}, since training, validation and test share none, "
                f"but {self._place} has {len(pool)} to split. Lower --data.ways, or use gp_folder.yaml, "
                "which needs two."
            )
        order = iter(generator(seed, "classes", 0).permutation(len(pool)))
        for stage in lacking:
            for _ in range(max(ways, round(_HELD_OUT_CLASSES * len(pool)))):
                name = pool[next(order)]
                classes[stage][name] = classes["train"].pop(name)
        sets = {stage: _image_set(own, sorted(own), screened, {}) for stage, own in classes.items()}
        return Splits(sets, screened.duplicates)

    @property
    def _place(self) -> str:
        return " + ".join(map(str, self.paths))

    @functools.cached_property
    def _listing(self) -> Listing:
        return self._read(())

    def _read(self, known_classes: Sequence[str]) -> Listing:
        listings = read_listings([*self.paths, *self.test_paths], known_classes)
        found = joined([listings[path] for path in self.paths])
        if not self.test_paths:
            return found
        sources = [listings[path] for path in self.test_paths]
        tested = joined([x._replace(stages={"test": x.stages.get("test") or x.merged()}) for x in sources])
        notes = [*found.notes, *tested.notes]
        if "test" in found.stages:
            notes.append(f"data.test_path replaces the test images in {self._place}.")
        return Listing(found.stages | tested.stages, notes, {**found.groups, **tested.groups})


def split_for_training(
    found: Listing, place: str, screen: Screen, admit: Admit | None = None, known_classes: Sequence[str] = ()
) -> Splits:
    """Check listed images, and return them as stages that all have the training images' classes.

    Args:
        found: The files by stage and class.
        place: What error messages call them.
        screen: Checks that the images are readable.
        admit: Refuses too many images before they are decoded.
        known_classes: The classes that the model has already. They count towards the minimum of two classes.
    """
    stages = _stages_by_image(found)
    if "train" not in stages:
        raise FewShotError(f"{place} has no training images, only {listing(list(stages))}.")
    listed = sorted(stages["train"])
    _require_two_classes({*listed, *known_classes}, place)
    if admit is not None:
        admit(stages)
    screened = without_copies({stage: _renamed(classes, listed, stage) for stage, classes in stages.items()}, screen)
    readable = sorted(screened.stages["train"])
    _require_two_classes({*readable, *known_classes}, place)
    duplicates = [*screened.duplicates, *find_near_copies(screened)]
    sets = _image_sets(screened, readable, found.groups)
    shared = sorted(filter(None, set(sets["train"].groups) & set(sets["test"].groups)))
    if shared:
        log.warning(f"The groups {listing(shared)} have training and test images, so the figures are too good.")
    return Splits(sets, duplicates)


def _stages(found: Listing) -> dict[str, Classes]:
    """Log the listing's warnings, and return its files by stage and class."""
    for note in found.notes:
        log.warning(note)
    return dict(found.stages)


def _stages_by_image(found: Listing) -> dict[str, Classes]:
    """Return the files by stage and class, with the validation images as the test set if there is no other."""
    stages = _stages(found)
    if "test" not in stages and "val" in stages:
        log.info("There is no test split, so the validation images are tested on, and nothing is tuned on them.")
        stages["test"] = stages.pop("val")
    return stages


def _require_two_classes(classes: set[str], place: str) -> None:
    if len(classes) < 2:
        found = f"only the class {min(classes)}" if classes else "no readable images"
        raise FewShotError(f"{place} has {found}. Give at least two classes. {ONE_CLASS_ADVICE}")


def _image_sets(screened: Screened, names: Sequence[str], groups: Mapping[Path, str]) -> dict[str, ImageSet]:
    if "test" in screened.stages and not screened.stages["test"]:
        raise FewShotError(
            "Every test image is unreadable, or a copy of a training image. Give other images, or no test set."
        )
    return {
        stage: _image_set(_renamed(screened.stages.get(stage, {}), names, stage), names, screened, groups)
        for stage in STAGES
    }


def _image_set(classes: Classes, names: Sequence[str], screened: Screened, groups: Mapping[Path, str]) -> ImageSet:
    found = ImageSet.from_lists([classes.get(name, []) for name in names], names)
    hashes = [screened.hashes[path] for path in found.images]
    return replace(found, groups=[groups.get(path) for path in found.images], hashes=hashes)


def _renamed(classes: Classes, names: Sequence[str], stage: str) -> Classes:
    """Return the files of `classes` under the spelling that the training classes, `names`, have."""
    renamed: Classes = {}
    matches = dict(zip(classes, match_classes(list(classes), names), strict=True))
    if unknown := [name for name, label in matches.items() if label == UNKNOWN and name not in names]:
        raise FewShotError(
            f"The {stage} classes {listing(unknown)} have no training images.{suggestion(unknown[0], names)} "
            "Rename them, add training images, or give them as --data.ood_paths."
        )
    for name, paths in classes.items():
        renamed.setdefault(name if name in names else names[matches[name]], []).extend(paths)
    return renamed
