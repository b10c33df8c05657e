"""The DataModule of methods on frozen encoders."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fewshot_gp.data.adaptation_sets import ADAPTATION_SETS
from fewshot_gp.data.base import Answer, Batches, FewShotData
from fewshot_gp.data.feature_sources import FeatureSource, FileSource, ImageSource, Request
from fewshot_gp.data.outliers import name_outliers
from fewshot_gp.errors import FewShotError, choose, require_at_least
from fewshot_gp.gp.examples import Examples, Features
from fewshot_gp.predictors.memory import ProblemSize

_TEST_ROWS = 1024


class FeatureBatch(NamedTuple):
    """M images of a stage: their features, labels [M] and numbers [M], and the classes that are scored, if not all."""

    features: Features
    labels: Tensor
    items: Tensor
    scored: Tensor | None
    stage: str


class FeatureData(FewShotData):
    """A seeded k-shot training set and the whole test set, as the features of frozen encoders.

    Args:
        dataset: The data set's name, or `features` for the feature file at `path`.
        path: An .npz feature file.
        encoders: Such as `[clip_rn50, dino_rn50, timm:resnet18.a1_in1k, hf:facebook/dinov2-small]`. The first from
            open_clip also gives the prior mean. For a feature file, which of its encoders to use: by default all.
        shots: Training images a class. With null, all of them.
        templates: Prompts with `{}` for the class name. By default, the data set's usual ones.
        sentences: Instead of templates, sentences a class: `paper`, or a JSON file that maps class names to lists.
        synthetic_path: Class folders of extra training images, which are never held out.
        synthetic_shots: How many of those a class. By default 8 up to 4 shots, and 2 beyond.
        train_crops: Average each training image's features over this many random crops. 0 takes the centre.
        max_val_images: A larger validation set is subsampled, evenly over classes. 0 leaves it unused.
        batch_size: Images that go through an encoder at once.
        ood_paths: Outliers to tell from the test images: folders, feature files, or names of data sets.
    """

    train: Examples
    validation: Examples | None
    test: Examples

    def __init__(
        self,
        dataset: str,
        path: str | None = None,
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
        root: str = "data",
        cache_dir: str | None = None,
        download: bool = True,
        num_workers: int | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(root, cache_dir, download, num_workers, seed)
        require_at_least(1, "data", shots=1 if shots is None else shots, batch_size=batch_size)
        require_at_least(0, "data", train_crops=train_crops, max_val_images=max_val_images)
        self.shots, self.max_val_images = shots, max_val_images
        self.dataset_name, self.outliers = dataset, name_outliers(ood_paths or [], ADAPTATION_SETS)
        images = choose("data set for a method on frozen encoders", dataset, {**ADAPTATION_SETS, "features": None})
        self.source: FeatureSource
        if images is not None:
            if path is not None:
                raise FewShotError(
                    f"data.path does not apply to {dataset}. Use data.root, or --config gp_features.yaml."
                )
            self.source = ImageSource(
                images, encoders or [], templates, sentences, synthetic_path, synthetic_shots, train_crops, batch_size
            )
        else:
            if path is None:
                raise FewShotError("Give the feature file as --data.path FILE.npz.")
            if templates or sentences or synthetic_path or synthetic_shots or train_crops:
                raise FewShotError(
                    "data.templates, sentences, synthetic_path, synthetic_shots and train_crops need images, "
                    "and do not apply to a feature file."
                )
            self.source = FileSource(Path(path).expanduser(), encoders)

        # The method sets these.
        self.tuning_steps, self.wants_validation, self._fits = 1, True, True
        self.admit: Callable[[ProblemSize], None] = lambda size: None

    def serve_test_only(self, text_embeddings: Tensor | None) -> None:
        """For a model that is fitted already. Its class embeddings [C, D], if it has any, replace the prompts."""
        self._fits = self.wants_validation = False
        self.source.text_embeddings = None if text_embeddings is None else text_embeddings.cpu()

    def fetch(self) -> None:
        self.source.fetch(self)

    def _load(self, device: torch.device) -> None:
        request = Request(self._fits, self.shots, self.max_val_images if self.wants_validation else 0, self.admit)
        stages = self.source.load(self, request, device)
        self.test, self._tested = stages["test"], {stage: stages[stage] for stage in ("test", *self.outliers)}
        if self._fits:
            self.train, self.validation = stages["train"], stages.get("val")
            self.admit(ProblemSize.of(self.train, self.validation))

    def describe(self) -> str:
        parts = [self.source.title, f"{self.test.classes:,} classes", f"{len(self.test.labels):,} test images"]
        if self._fits:
            rows = f"{len(self.train.labels):,} training images"
            parts.insert(2, rows if self.shots is None else f"{self.shots}-shot")
        return ", ".join(parts)

    def task(self) -> dict[str, Any]:
        return {
            "dataset": self.dataset_name,
            "title": self.source.title,
            "shots": self.shots if self._fits else None,
            "encoders": sorted(encoder.name for encoder in self.source.encoders),
            "synthetic": self._fits and self.train.synthetic is not None,
        }

    def answer(self, item: int, position: int, predicted: int) -> Answer:
        image, classes = self.source.test_images[item] if self.source.test_images else None, self.source.classes
        return Answer(image, str(image or f"test row {item}"), classes[self.test.labels[item]], classes[predicted])

    def train_dataloader(self) -> Batches:
        """One item a tuning step. Every step uses the whole training set, which the method holds."""
        return Batches(self.tuning_steps, torch.tensor)

    def test_dataloader(self) -> Batches:
        """The test images, then each set of outliers."""
        return sum(map(self._batches, self.outliers), self._batches("test")).own_share()

    def _batches(self, stage: str) -> Batches:
        examples, scored = self._tested[stage], self.source.scored.get(stage)
        numbers = torch.arange(len(examples.labels))

        def batch(number: int) -> FeatureBatch:
            rows = slice(number * _TEST_ROWS, (number + 1) * _TEST_ROWS)
            return FeatureBatch(examples.features.select(rows), examples.labels[rows], numbers[rows], scored, stage)

        return Batches(math.ceil(len(numbers) / _TEST_ROWS), batch)
