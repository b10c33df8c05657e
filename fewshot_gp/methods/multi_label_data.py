"""The DataModule of images that may each have any number of labels."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from typing_extensions import override

from fewshot_gp._util.files import value_digest
from fewshot_gp._util.seeding import generator
from fewshot_gp.api.options import ImageOptions
from fewshot_gp.api.tagging.learning import admit, with_grid
from fewshot_gp.data.own.tagged import TaggedImages, TagListing, find_tagged, screened_tags
from fewshot_gp.data.screening import content_key
from fewshot_gp.encoders.presets import DEFAULT_ENCODERS, PHOTO
from fewshot_gp.encoders.registry import with_presets
from fewshot_gp.errors import FewShotError, listing, suggestion
from fewshot_gp.methods.image_files import ImageFileDataModule
from fewshot_gp.saved import SavedModel

log = logging.getLogger(__name__)


class TaggedBatch(NamedTuple):
    """M image files, and their targets [M, C]: 1 if an image has a label, 0 if it has not, and NaN if unknown."""

    images: list[Path]
    targets: Tensor


class MultiLabelDataModule(ImageFileDataModule):
    """Your own images, with any number of labels each.

    Its loaders give `TaggedBatch`es. It also takes the arguments of `FewShotDataModule`, such as `seed`.

    Args:
        path: A label file, an export's folder or class folders; or a list of such.
        test_path: Labelled test images. They replace any that `path` has.
        encoders: The frozen encoders' names. If they include the default DINOv2, its grid of patches is added.
        templates: The prompts for the labels' names, with `{}` for the name.
        sentences: A JSON file with sentences for each label, to use instead of the templates.
        shots: The number of images to draw for each label. With null, all images.
        batch_size: The number of images that go through an encoder at once.
        multi_label: Always true. With `gp_folder.yaml`, this key is what chooses several labels an image.
        dataset: Always folder.
        **options: The arguments of `FewShotDataModule`.

    Attributes:
        stages: Once loaded, the images under `train` and `test`.
        labels: Once loaded, the labels' names.

    Examples:
        ```python
        data = MultiLabelDataModule("leaves/labels.csv")
        ```
    """

    stages: dict[str, TaggedImages]
    labels: list[str]

    def __init__(
        self,
        path: str | list[str] | None = None,
        test_path: str | list[str] | None = None,
        encoders: list[str] | None = None,
        templates: list[str] | None = None,
        sentences: str | None = None,
        shots: int | None = None,
        batch_size: int = 16,
        multi_label: bool = True,
        dataset: str = "folder",
        **options: Any,
    ) -> None:
        super().__init__(**options)
        names = [encoders] if isinstance(encoders, str) else encoders or DEFAULT_ENCODERS
        self._take(path, test_path, with_grid(with_presets(names)), shots, batch_size)
        if not multi_label or dataset != "folder" or not self.paths:
            raise FewShotError(
                "For several labels an image, use --config gp_folder.yaml --data.multi_label true, "
                "and give a label file as --data.path."
            )
        self.templates = templates or [PHOTO]
        self.sentences = sentences
        self._listings: dict[tuple[str, ...], dict[str, TagListing]] = {}

    @override
    def image_options(self, device: torch.device) -> ImageOptions:
        return replace(super().image_options(device), templates=self.templates)

    @override
    def content(self) -> str | None:
        if not all(path.exists() for path in (*self.paths, *self.test_paths)):
            return None

        def key(found: TagListing, image: Path) -> str:
            present, absent = found.tags[image]
            return repr([content_key(image), sorted(present), absent and sorted(absent), found.groups.get(image)])

        return value_digest({stage: sorted(key(own, x) for x in own.tags) for stage, own in self._listed(()).items()})

    @override
    def describe(self) -> str:
        parts = [self._title, f"{len(self.labels):,} labels"]
        if "train" in self.stages:
            parts.append(f"{self._count('train'):,} images")
        return ", ".join([*parts, f"{self._count('test'):,} test images" if self.has_test else "not tested"])

    def _listed(self, known: tuple[str, ...]) -> dict[str, TagListing]:
        if known not in self._listings:
            found = [find_tagged(path, known) for path in self.paths]
            train = TagListing.joined(x["train"] for x in found if "train" in x)
            names = {*known, *(name for tags in train.tags.values() for name in tags.present)}
            separate = [find_tagged(path, names) for path in self.test_paths]
            tested = [x.get("test") or x["train"] for x in separate] or [x["test"] for x in found if "test" in x]
            self._listings[known] = {"train": train, "test": TagListing.joined(tested)}
        return self._listings[known]

    @override
    def _load(self, model: SavedModel | None) -> None:
        listed = self._listed(() if model is None else tuple(model.classes))
        screen = self.options.screen(None if model is None else model.encoding)
        self.stages = {}
        tested = listed["test"]
        if model is None:
            if self.shots is None:
                admit(len(listed["train"].tags))
            train = screened_tags(listed["train"], screen)
            self.labels = train.labels()
            self.stages["train"] = train = train if self.shots is None else drawn(train, self.shots, self.seed)
            admit(len(train.tags))
            learnt = {
                found.digest: group for found, group in zip(train.images.hashes, train.images.groups, strict=True)
            }
        else:
            self.labels = list(model.classes)
            learnt = {str(record.pixels_sha256): record.group for record in model.images}
            tested = tested if tested.tags else listed["train"]
        test = screened_tags(tested, screen, self.labels)
        if unknown := sorted({name for tags in test.tags for name in tags.present} - set(self.labels)):
            raise FewShotError(
                f"The test labels {listing(unknown)} have no training images.{suggestion(unknown[0], self.labels)} "
                "Rename them, or add training images."
            )
        rows = [row for row, found in enumerate(test.images.hashes) if found.digest not in learnt]
        if tested.tags and not rows:
            raise FewShotError("Every test image is unreadable, or a copy of a training image. Give other images.")
        if len(rows) < len(test.tags):
            log.warning(f"{len(test.tags) - len(rows):,} of the test images are training images, and are left out.")
        self.stages["test"] = test = test.select(rows)
        if shared := sorted(filter(None, set(learnt.values()) & set(test.images.groups))):
            log.warning(f"The groups {listing(shared)} have training and test images, so the figures are too good.")

    @override
    def _count(self, stage: str) -> int:
        return len(self.stages[stage].tags)

    @override
    def _batch(self, stage: str, rows: range) -> TaggedBatch:
        some = self.stages[stage].select(rows)
        return TaggedBatch(list(some.images.images), some.targets(self.labels))


def drawn(images: TaggedImages, shots: int, seed: int) -> TaggedImages:
    """Return `shots` further `images` for each label in turn, as `seed` draws them. They keep all their labels."""
    chosen: set[int] = set()
    labels = sorted({name for tags in images.tags for name in tags.present})
    for number, label in enumerate(labels):
        own = [row for row, tags in enumerate(images.tags) if label in tags.present]
        if len(own) < shots:
            raise FewShotError(f"data.shots asks for {shots:,} images a label, but {label} has {len(own):,}. Lower it.")
        chosen.update([row for row in generator(seed, "shots", number).permutation(own) if row not in chosen][:shots])
    return images.select(sorted(chosen))
