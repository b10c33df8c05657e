"""The DataModule of methods on frozen encoders."""

import functools
import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from pytorch_lightning.trainer.states import TrainerFn
from torch import Tensor
from typing_extensions import override

from fewshot_gp._util.discovery import find
from fewshot_gp._util.files import as_paths, value_digest
from fewshot_gp.calibration.folds import can_hold_out, cross_validation_folds
from fewshot_gp.data.adaptation.sets import ADAPTATION_SETS
from fewshot_gp.data.outliers import name_outliers
from fewshot_gp.data.own.duplicates import MISLABELLED, Finding
from fewshot_gp.data.own.images import OwnImages
from fewshot_gp.encoders.registry import with_presets
from fewshot_gp.encoders.settings import ReadingOptions
from fewshot_gp.errors import FewShotError, listing, require_at_least
from fewshot_gp.features.feature_set import FeatureSet
from fewshot_gp.features.sources import FileSource, ImageSource, LoadedTask, Request
from fewshot_gp.methods.data import Batches, FewShotDataModule, TestedImage
from fewshot_gp.models.memory import ProblemSize
from fewshot_gp.records import Examples, Features
from fewshot_gp.saved import SavedModel

log = logging.getLogger(__name__)

_TEST_ROWS = 1024


class FeatureBatch(NamedTuple):
    """The features of M images.

    Attributes:
        features: One [M, D] for each encoder, and any zero-shot scores [M, C].
        labels: The images' classes, [M].
        items: Their positions in their stage, [M].
        scored: The classes that the stage is scored over, if not all.
        stage: `train`, `val`, `test`, or the name of a set of outliers.
        fold: If it is not None, the images are for a model that is fitted without that fold of the training rows.
    """

    features: Features
    labels: Tensor
    items: Tensor
    scored: Tensor | None
    stage: str
    fold: int | None = None


@dataclass(frozen=True)
class FeatureNeeds:
    """What a method needs a `FeatureDataModule` to load.

    Attributes:
        validation: Whether the validation images are worth encoding.
        folds: Whether the method can be fitted again for each fold of a cross-validation.
        encoders: The encoders to use in place of `data.encoders`, if any.
        model: A fitted model. If there is one, only test images are loaded, and they are read as its own were.
        admit: Is called with the job's size before any long work, and raises an error if it cannot fit in memory.
        views: Whether the views of the training images are worth encoding.
        each_crop: Whether it uses the single crops of `data.train_crops`, and not only their mean.
    """

    validation: bool = True
    folds: bool = True
    encoders: tuple[str, ...] | None = None
    model: SavedModel | None = None
    admit: Callable[[ProblemSize], None] = field(default=lambda size: None, compare=False)
    views: bool = False
    each_crop: bool = False


class FeatureDataModule(FewShotDataModule):
    """A seeded k-shot training set and the whole test set, as the features of frozen encoders.

    Its loaders give `FeatureBatch`es. It also takes the arguments of `FewShotDataModule`, such as `root` and `seed`.

    Args:
        dataset: The data set's name; or `folder` for your own images at `path`, or `features` for a feature file there.
        path: Class folders, a CSV or .xlsx file of path and label, or a list of such; or one .npz feature file.
        encoders: Such as `[clip_rn50, dino_rn50, timm:resnet18.a1_in1k, hf:facebook/dinov2-small]`. The first that
            reads text also gives the prior mean. For a feature file, which of its encoders to use: by default all.
        shots: The number of training images of each class. With null, all of them.
        templates: Prompts with `{}` for the class name. By default, the data set's usual ones.
        sentences: In place of templates: `paper`, `cupl`, or a JSON file that maps class names to lists of sentences.
        synthetic_path: Class folders of extra training images, which are never held out.
        synthetic_shots: How many of those to take of each class. By default 8 up to 4 shots, and 2 beyond.
        train_crops: The number of random crops to encode of each training image. 0 takes the centre.
        max_val_images: A larger validation set is subsampled, evenly over classes. 0 leaves it unused.
        batch_size: The number of images that go through an encoder at once.
        ood_paths: Outliers to tell from the test images: folders, feature files, or names of data sets.
        test_path: Your own labelled test images. Without any, the figures are cross-validated.
        folds: The folds of that cross-validation, which also finds likely wrong labels in your own images. 0 skips it.
        **options: The arguments of `FewShotDataModule`.

    Attributes:
        source: The images with their encoders, or the feature file.
        loaded: Once loaded, the features and images of every stage.
        held_out: For each fold, a mask of the training rows that it holds out.
        cross_validated: Whether the folds stand in for a test set.

    Examples:
        ```python
        benchmark = FeatureDataModule("eurosat", encoders=["clip_rn50"], shots=4, root="data")
        own = FeatureDataModule("folder", path="photos", encoders=["fast"], shots=None)
        features = FeatureDataModule("features", path="features.npz", shots=4)
        ```
    """

    loaded: LoadedTask
    held_out: Sequence[Tensor] = ()
    cross_validated = False

    def __init__(
        self,
        dataset: str,
        path: str | list[str] | None = None,
        encoders: list[str] | None = None,
        shots: int | None = 16,
        templates: list[str] | None = None,
        sentences: str | None = None,
        synthetic_path: str | None = None,
        synthetic_shots: int | None = None,
        train_crops: int = 0,
        max_val_images: int = 4096,
        batch_size: int = 16,
        ood_paths: list[str] | None = None,
        test_path: str | list[str] | None = None,
        folds: int = 5,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        if folds:
            require_at_least(2, "data", folds=folds)
        require_at_least(1, "data", shots=1 if shots is None else shots, batch_size=batch_size)
        require_at_least(0, "data", train_crops=train_crops, max_val_images=max_val_images)
        self.dataset_name = dataset
        self.shots = shots
        self.max_val_images = max_val_images
        self.folds = folds
        self.outliers = name_outliers([str(entry) for entry in ood_paths or []], ADAPTATION_SETS)
        self._needs: FeatureNeeds | None = None
        encoders = [encoders] if isinstance(encoders, str) else encoders

        known = {**ADAPTATION_SETS, "folder": None, "features": None}
        benchmark = find("data set for a method on frozen encoders", dataset, known)
        if dataset == "folder":
            self.own = OwnImages(as_paths(path), as_paths(test_path))
        elif test_path is not None:
            raise FewShotError(f"data.test_path does not apply to {dataset}. Use --config gp_folder.yaml.")
        elif benchmark and path is not None:
            raise FewShotError(
                f"data.path does not apply to {dataset}. Use data.root, or gp_folder.yaml or gp_features.yaml."
            )
        self.source: ImageSource | FileSource
        images = self.own or benchmark
        for_images = templates, sentences, synthetic_path, synthetic_shots, train_crops
        if images is not None:
            self.source = ImageSource(images, with_presets(encoders or []), *for_images, batch_size)
            return
        if len(as_paths(path)) != 1:
            raise FewShotError("Give one feature file, as --data.path FILE.npz.")
        if any(for_images) or self.options.reading != ReadingOptions():
            raise FewShotError(
                "data.templates, sentences, synthetic_path, synthetic_shots, train_crops, precision, reduce_jpegs, "
                "frame, pixel_range, bands and plane need images, and do not apply to a feature file."
            )
        self.source = FileSource(as_paths(path)[0], encoders)

    @property
    def training_set(self) -> FeatureSet:
        """The training images' features, with all that a saved model keeps of them."""
        return self.loaded.sets["train"]

    @property
    def train(self) -> Examples:
        """The training rows."""
        return self.training_set.examples

    @property
    def validation(self) -> Examples | None:
        """The validation rows, if there are any and they were loaded."""
        return self.loaded.sets["val"].examples if "val" in self.loaded.sets else None

    @property
    def test(self) -> Examples:
        """The test rows. Without a test set they are the training rows, which the folds hold out in turn."""
        return self.loaded.sets["test"].examples

    @property
    def classes(self) -> list[str]:
        """The class names, which the labels index."""
        return list(self.loaded.sets["test"].classes)

    @override
    def content(self) -> str | None:
        return self._content

    @functools.cached_property
    def _content(self) -> str | None:
        return self.source.content()

    def fingerprint(self) -> str:
        """Return a digest that is equal for two DataModules if they give the same training rows."""
        deciding = "dataset", "shots", "seed", "encoders", "templates", "sentences", "synthetic_path", "train_crops"
        return value_digest([self.content(), [self.hparams.get(key) for key in deciding], vars(self.options.reading)])

    @override
    def fetch(self, needs: FeatureNeeds) -> None:
        self.source.fetch(self.options, self._request(needs))

    @override
    def load(self, needs: FeatureNeeds | None = None, device: torch.device | str = "cpu") -> None:
        needs = needs or self._needs or FeatureNeeds()
        if self._needs in (needs, replace(needs, validation=True)):
            return
        loaded = self.source.load(self.options, self._request(needs), torch.device(device))
        sets = dict(loaded.sets)
        self.held_out = ()
        if "train" in sets and (self.own is not None or "test" not in sets):
            sets["train"] = sets["train"].with_near_copies()
            rows = sets["train"].examples
            if self.folds and needs.folds:
                self.held_out = cross_validation_folds(rows.labels, can_hold_out(rows), self.folds, rows.groups)
        self.cross_validated = "test" not in sets and bool(self.held_out)
        self.has_test = "test" in sets or self.cross_validated
        images = dict(loaded.images)
        if "test" not in sets:
            self._say_how_it_is_measured(sets["train"], needs)
            sets["test"] = sets["train"]
            if images:
                images["test"] = images["train"]
        self.loaded = loaded._replace(sets=sets, images=images)
        self.encoding = sets["test"].origin.encoding
        self.duplicates = loaded.duplicates
        self._needs = needs

    @override
    def describe(self) -> str:
        parts = [self.source.title, f"{self.test.classes:,} classes"]
        if "train" in self.loaded.sets:
            parts.append(f"{len(self.train.labels):,} training images" if self.shots is None else f"{self.shots}-shot")
        if self.cross_validated:
            parts.append(f"cross-validated in {len(self.held_out)} folds")
        else:
            parts.append(f"{len(self.test.labels):,} test images" if self.has_test else "not tested")
        return ", ".join(parts)

    @override
    def task(self) -> dict[str, Any]:
        fits = "train" in self.loaded.sets
        return {
            "dataset": self.dataset_name,
            "title": f"{self.source.title} (cross-validated)" if self.cross_validated else self.source.title,
            "shots": self.shots if fits else None,
            "encoders": sorted(encoder.name for encoder in self.loaded.sets["test"].origin.encoders),
            "synthetic": fits and self.train.synthetic is not None,
        }

    @override
    def test_notes(self) -> dict[str, float]:
        return {"cross_validation_folds": len(self.held_out)} if self.cross_validated else {}

    @override
    def independent_images(self) -> dict[str, tuple[int, int]]:
        if self.own is None:
            return {}
        stages = {stage: own.examples for stage, own in self.loaded.sets.items() if stage in ("train", "test")}
        groups = {stage: rows.group_numbers()[rows.real()] for stage, rows in stages.items()}
        return {stage: (len(numbers.unique()), len(numbers)) for stage, numbers in groups.items()}

    @override
    def class_names(self) -> list[str]:
        scored = self.loaded.scored.get("test")
        return self.classes if scored is None else [self.classes[label] for label in scored]

    @override
    def findings(self, suspects: list[list[float]]) -> list[Finding] | None:
        if self.duplicates is None:
            return None
        names = self.classes
        doubted = []
        for row, guess, confidence in suspects:
            file = self.loaded.images["train"][int(row)]
            label = names[self.train.labels[int(row)]]
            doubted.append(Finding(MISLABELLED, file, label, None, names[int(guess)], confidence))
        return [*doubted, *self.duplicates]

    @override
    def tested_image(self, item: int, position: int, predicted: int) -> TestedImage:
        image = self.loaded.images["test"][item] if self.loaded.images else None
        label = self.classes[self.test.labels[item]]
        return TestedImage(image, str(image or f"test row {item}"), label, self.classes[predicted])

    @property
    def _tuning_steps(self) -> int | None:
        """The number of steps of the method that is being run, or None if the module is not a method of ours."""
        return None if self.trainer is None else getattr(self.trainer.lightning_module, "tuning_steps", None)

    @override
    def train_dataloader(self) -> Batches:
        """Return the whole training set as one batch. For a method of ours, it comes once for each tuning step."""
        rows = self.train
        batch = FeatureBatch(rows.features, rows.labels, torch.arange(len(rows.labels)), None, "train")
        return Batches(self._tuning_steps or 1, lambda _: batch)

    @override
    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        if self._tuning_steps and self.trainer is not None and self.trainer.training:
            return batch  # The method has the training rows on the device already.
        return super().transfer_batch_to_device(batch, device, dataloader_idx)

    @override
    def val_dataloader(self) -> Iterable[FeatureBatch]:
        """Return the validation images, or without any the folds of the training images."""
        is_ours = self._tuning_steps is not None
        if is_ours and self.trainer is not None and self.trainer.state.fn == TrainerFn.FITTING:
            # Our methods have no model until their tuning ends. Lightning would warn of a loader whose length is 0.
            return iter(())
        if self.validation is not None:
            return self._batches([("val", torch.arange(len(self.validation.labels)), None)])
        if not is_ours:
            return iter(())
        folds = self.validation_folds()
        if not folds:
            raise FewShotError("There is no validation set, and no training image can be held out in its place.")
        return self._batches([("train", mask.nonzero()[:, 0], fold) for fold, mask in enumerate(folds)])

    def validation_folds(self) -> Sequence[Tensor]:
        """Return masks of the training rows that stand in for a validation set: `held_out`, if it has any."""
        if (
            self.held_out
            or not self.folds
            or "train" not in self.loaded.sets
            or not (self._needs and self._needs.folds)
        ):
            return self.held_out
        rows = self.training_set.with_near_copies().examples
        return cross_validation_folds(rows.labels, can_hold_out(rows), self.folds, rows.groups)

    @override
    def test_dataloader(self) -> Batches:
        """Return the test images and each set of outliers, and then each fold of the training images."""
        if not self.has_test:
            raise FewShotError("There is no test set, and no cross-validation in its place. Give a test_path.")
        numbers = {name: torch.arange(len(self.loaded.sets[name].examples.labels)) for name in ("test", *self.outliers)}
        parts: list[tuple[str, Tensor, int | None]] = []
        if not self.cross_validated:
            parts += [(stage, rows, None) for stage, rows in numbers.items()]
        for fold, mask in enumerate(self.held_out):
            parts.append(("test" if self.cross_validated else "train", mask.nonzero()[:, 0], fold))
            if self.cross_validated:  # Variances of different models cannot be compared, so outliers meet these too.
                parts += [(stage, numbers[stage][fold :: len(self.held_out)], fold) for stage in self.outliers]
        return self._batches(parts)

    @override
    def predict_dataloader(self) -> Batches:
        """Return the test images, or without any the training images."""
        return self._batches([("test", torch.arange(len(self.test.labels)), None)])

    def _batches(self, parts: Sequence[tuple[str, Tensor, int | None]]) -> Batches:
        """Return this process's batches of `parts`, each of which is a stage, rows of it, and a fold or None."""
        cut = [(stage, some, fold) for stage, rows, fold in parts for some in rows.split(_TEST_ROWS) if len(some)]

        def batch(number: int) -> FeatureBatch:
            stage, rows, fold = cut[number]
            examples = self.loaded.sets[stage].examples.select(rows)
            return FeatureBatch(examples.features, examples.labels, rows, self.loaded.scored.get(stage), stage, fold)

        return Batches(len(cut), batch).own_share()

    def _request(self, needs: FeatureNeeds) -> Request:
        validation_rows = self.max_val_images if needs.validation else 0
        return Request(
            self.shots,
            validation_rows,
            self.outliers,
            needs.encoders,
            needs.model,
            needs.admit,
            needs.views,
            needs.each_crop,
        )

    def _say_how_it_is_measured(self, train: FeatureSet, needs: FeatureNeeds) -> None:
        if not self.has_test:
            cause = "every class has one image, or one group" if self.folds else "data.folds is 0"
            if not needs.folds:
                cause = "this method is too slow to cross-validate"
            if self.outliers:
                raise FewShotError(f"Outliers are told from test images, but there are none, and {cause}.")
            log.warning(f"There is no test set, and {cause}, so the model is saved without being measured.")
            return
        log.info(
            "The figures are cross-validated on the labelled images. "
            "Each fold's model has fewer images than the saved one, so they tend to be a little low."
        )
        counts = train.examples.independent_counts()
        singles = [name for name, count in zip(train.classes, counts, strict=True) if count == 1]
        if singles:
            log.warning(f"These classes have one image, and count in no figure: {listing(singles)}.")
