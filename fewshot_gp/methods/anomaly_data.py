"""The DataModule of the methods that find defects."""

import functools
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from typing_extensions import override

from fewshot_gp._util.files import value_digest
from fewshot_gp._util.seeding import generator
from fewshot_gp.api.inspection.learning import admit
from fewshot_gp.data.image_set import ImageSet
from fewshot_gp.data.own.parts import Parts, find_parts, screened, tested_parts
from fewshot_gp.data.screening import content_key
from fewshot_gp.encoders.presets import PATCH_ENCODER
from fewshot_gp.errors import FewShotError
from fewshot_gp.methods.image_files import ImageFileDataModule
from fewshot_gp.saved import SavedModel

log = logging.getLogger(__name__)


class PartsBatch(NamedTuple):
    """Some images of parts. They are not decoded yet, since each detector resizes them in its own way.

    Attributes:
        images: The files.
        is_bad: Whether each has a defect.
        masks: The file of each one's mask, or None.
    """

    images: list[Path]
    is_bad: list[bool]
    masks: list[Path | None]


class AnomalyDataModule(ImageFileDataModule):
    """Good images to learn from, and any good and defective ones to test on.

    Its loaders give `PartsBatch`es. It also takes the arguments of `FewShotDataModule`, such as `seed`.

    Args:
        path: A folder of good images, a folder in MVTec AD's layout, or a label file; or a list of such.
        test_path: Test images, with the good ones in a folder called good. They replace any that `path` has.
        encoders: The name of one frozen vision transformer, in a list.
        shots: The number of good images to draw. With null, all of them.
        batch_size: The number of test images in a batch.
        **options: The arguments of `FewShotDataModule`.

    Attributes:
        stages: Once loaded, the images under `train` and `test`. Their first class is good, and their second defective.

    Examples:
        ```python
        data = AnomalyDataModule("mvtec/bottle", shots=4)
        ```
    """

    stages: Mapping[str, ImageSet]

    def __init__(
        self,
        path: str | list[str] | None = None,
        test_path: str | list[str] | None = None,
        encoders: list[str] | None = None,
        shots: int | None = None,
        batch_size: int = 16,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        names = [encoders] if isinstance(encoders, str) else encoders or [PATCH_ENCODER]
        self._take(path, test_path, names, shots, batch_size)
        if not self.paths:
            raise FewShotError("Give a folder of good images as --data.path.")
        self._masks: Mapping[Path, Path] = {}

    @override
    def content(self) -> str | None:
        return self._content

    @functools.cached_property
    def _content(self) -> str | None:
        if not all(path.exists() for path in (*self.paths, *self.test_paths)):
            return None

        def keys(parts: Parts) -> list[list[str]]:
            kinds = parts.good, parts.bad, list(parts.masks.values())
            return [sorted((content_key(x) or b"").hex() + parts.groups.get(x, "") for x in kind) for kind in kinds]

        return value_digest({stage: keys(parts) for stage, parts in self._listed.items()})

    @functools.cached_property
    def _listed(self) -> dict[str, Parts]:
        found = [find_parts(path) for path in self.paths]
        tested = [tested_parts(path) for path in self.test_paths] or [x["test"] for x in found if "test" in x]
        return {"train": sum((x["train"] for x in found), Parts()), "test": sum(tested, Parts())}

    @override
    def _load(self, model: SavedModel | None) -> None:
        listed = dict(self._listed)
        if model is None:
            admit(listed["train"])
        else:
            listed = {"test": listed["test"] or sum(map(tested_parts, self.paths), Parts())}
        stages = screened(listed, self.options.screen(None if model is None else model.encoding))
        if model is None:
            stages["train"] = self._drawn(stages["train"])
        else:
            stages["test"] = _unseen(stages["test"], model)
        if listed["test"] and not stages["test"]:
            raise FewShotError("Every test image is unreadable, or a copy of a training image. Give other images.")
        self.stages = stages
        self._masks = listed["test"].masks

    @override
    def describe(self) -> str:
        parts = [self._title]
        if "train" in self.stages:
            good, bad = map(len, self.stages["train"].rows_by_class())
            parts.append(f"{good:,} good images" + (f" and {bad:,} defective ones" if bad else ""))
        return ", ".join([*parts, f"{len(self.stages['test']):,} test images" if self.has_test else "not tested"])

    def _drawn(self, train: ImageSet) -> ImageSet:
        good, bad = train.rows_by_class()
        if self.shots is None:
            return train
        if len(good) < self.shots:
            raise FewShotError(
                f"data.shots asks for {self.shots:,} good images, but there are {len(good):,}. Lower it."
            )
        return train.select([*sorted(generator(self.seed, "shots", 0).permutation(good)[: self.shots]), *bad])

    @override
    def _count(self, stage: str) -> int:
        return len(self.stages[stage])

    @override
    def _batch(self, stage: str, rows: range) -> PartsBatch:
        images = self.stages[stage].select(rows)
        files = list(images.images)
        return PartsBatch(files, list(map(bool, images.targets)), [self._masks.get(file) for file in files])


def _unseen(images: ImageSet, model: SavedModel) -> ImageSet:
    """Return the test `images` without those that the `model` has learnt."""
    learnt = {record.pixels_sha256 for record in model.images}
    rows = [row for row, found in enumerate(images.hashes) if found.digest not in learnt]
    if len(rows) < len(images):
        log.warning(f"The model has learnt {len(images) - len(rows):,} of the test images, which are left out.")
    return images.select(rows)
