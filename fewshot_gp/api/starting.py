"""A saved model that a pile starts from."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch

from fewshot_gp.api.classifier import ImageClassifier
from fewshot_gp.api.fitting import training_set
from fewshot_gp.api.image_model import ImageModel
from fewshot_gp.errors import FewShotError, listing
from fewshot_gp.features.feature_set import FeatureSet
from fewshot_gp.models.ensemble.named import NamedClassesPredictor
from fewshot_gp.models.ensemble.predictor import GPEnsemblePredictor
from fewshot_gp.saved import finds_defects, model_folder, read_description

_FIXED_BY_THE_MODEL = ("templates", "frame", "pixel_range", "bands")


@dataclass(frozen=True, eq=False)
class StartingModel:
    """A fitted GP ensemble, whose labelled images count beside those of a pile.

    Attributes:
        model: The model with its encoders.
        train: The features of its labelled images.
    """

    model: ImageModel
    train: FeatureSet

    @classmethod
    def load(cls, folder: Path, **options: Any) -> Self:
        """Open the saved model in `folder`. The `options` are those of `ImageClassifier.load`."""
        if fixed := [f"--{name}" for name in _FIXED_BY_THE_MODEL if name in options]:
            raise FewShotError(f"A saved model has its own {listing(fixed)}. Leave that out.")
        description = read_description(model_folder(folder))
        refusal = FewShotError(
            f"A pile can start from the GP ensemble's default recipe, with templates and without crops. "
            f"This model of {description['method']} is not that."
        )
        if finds_defects(description):
            raise refusal
        model = ImageClassifier.load(folder, lazy=True, **options).model
        saved = model.saved
        has_sentences = saved.prior_encoder is not None and saved.templates is None
        if (
            not isinstance(saved.predictor, GPEnsemblePredictor | NamedClassesPredictor)
            or has_sentences
            or saved.train_crops
        ):
            raise refusal
        return cls(model, training_set(saved, saved.predictor.train))

    def labels(self, names: Mapping[str, str]) -> dict[int, str]:
        """Return each labelled image's class by its row, under the new `names`. A class without one is left out."""
        own = [self.train.classes[label] for label in self.train.examples.labels.tolist()]
        return {row: names[name] for row, name in enumerate(own) if name in names}

    def renamed(self, names: Mapping[str, str], without: set[str]) -> FeatureSet:
        """Return the labelled images under the new `names`, but not those whose pixels' digests are in `without`."""
        train = self.train
        labels = {
            row: name for row, name in self.labels(names).items() if train.records[row].pixels_sha256 not in without
        }
        classes = sorted(set(labels.values()))
        rows = train.examples.select(torch.tensor(list(labels), dtype=torch.long))
        numbers = torch.tensor([classes.index(name) for name in labels.values()], dtype=torch.long)
        examples = rows._replace(labels=numbers, classes=len(classes))
        return replace(
            train, examples=examples, classes=classes, zero_shot=None, records=[train.records[row] for row in labels]
        )
