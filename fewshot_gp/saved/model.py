"""`SavedModel`, the last step of every fit: a predictor, with all that it takes to read new images."""

import logging
import os
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

import fewshot_gp.models.anomaly.gp_detector
import fewshot_gp.models.anomaly.neighbours
import fewshot_gp.models.baselines.frozen.clip_lora
import fewshot_gp.models.cdkt.predictor
import fewshot_gp.models.ensemble.named
import fewshot_gp.models.ensemble.paper
import fewshot_gp.models.multi_label.predictor  # noqa: F401  (importing a predictor registers its kind)
from fewshot_gp._util.discovery import REMEDY, knows
from fewshot_gp._util.version import __version__
from fewshot_gp.calibration.decisions import HeldOut, Policy
from fewshot_gp.encoders.registry import with_plain_gelu
from fewshot_gp.encoders.settings import EncodingSettings
from fewshot_gp.errors import FewShotError, brief
from fewshot_gp.migrations.saved_model import upgrade_description, with_settings_of_its_run
from fewshot_gp.models.ensemble.predictor import GPEnsemblePredictor
from fewshot_gp.models.predictor import PREDICTORS, Predictor
from fewshot_gp.records import EncoderRecord, ImageRecord
from fewshot_gp.saved.files import (
    FORMAT_VERSION,
    model_folder,
    read_description,
    read_tensors,
    require_room,
    write_model,
)

log = logging.getLogger(__name__)

_PREDICTOR = "predictor."
_HELD_OUT = "held_out."
_VALIDATION = "validation.features", "validation.labels"


@dataclass(frozen=True, eq=False)
class SavedModel:
    """A fitted model of any method, with all that is needed to predict on another machine.

    To classify images with one, give its folder to `ImageClassifier.load`.

    Examples:
        ```python
        model = SavedModel.load("run/model")
        print(model.method, model.classes, [encoder.name for encoder in model.encoders])
        ```

    Attributes:
        method: The registered name of the method that was fitted.
        predictor: What turns features into probabilities.
        classes: Names in column order. An episodic model has none: they come with each support set.
        encoders: The frozen encoders, in the order of the predictor's features.
        prior_encoder: The position in `encoders` of the one whose zero-shot scores are the prior.
        text_embeddings: That encoder's unit class embeddings, [C, D].
        parameters: The GP ensemble's settings, as the estimator's arguments.
        policy: The coverage of its sets and how often it abstains, unless a caller asks otherwise.
        images: The training images, one for each distinct training row. Empty if the rows came as features.
        templates: The prompts behind `text_embeddings`, for a class that is added later; None for sentences.
        validation: An episodic model's embeddings [N, D] of a few validation images, and their labels [N].
        encoding: How images are read for its frozen encoders.
        train_crops: The number of random crops that each training image's features were averaged over, or 0.
        columns: For each encoder, the names of its features, if they came as a DataFrame.
        scored_classes: How many of the classes, from the first, a caller's prior need have scores for; None for all.
    """

    method: str
    predictor: Predictor
    classes: list[Any] = field(default_factory=list)
    encoders: list[EncoderRecord] = field(default_factory=list)
    prior_encoder: int | None = None
    text_embeddings: Tensor | None = None
    parameters: dict[str, Any] = field(default_factory=dict)
    policy: Policy = field(default_factory=Policy)
    images: list[ImageRecord] = field(default_factory=list)
    templates: list[str] | None = None
    validation: tuple[Tensor, Tensor] | None = None
    encoding: EncodingSettings = field(default_factory=EncodingSettings)
    train_crops: int = 0
    columns: list[list[str] | None] | None = None
    scored_classes: int | None = None

    @property
    def used_encoders(self) -> list[int]:
        """The positions of the encoders that new images must go through. The others are kept for adding images."""
        if isinstance(self.predictor, GPEnsemblePredictor):
            return list(self.predictor.selection.encoders)
        return list(range(len(self.encoders)))

    def for_predicting(self) -> Self:
        """Return a model that gives the same answers, and has only the `used_encoders`."""
        if not isinstance(self.predictor, GPEnsemblePredictor) or self.predictor.selection.uses_prior:
            return self
        return replace(
            self,
            predictor=self.predictor.without_unused_encoders(),
            encoders=[self.encoders[number] for number in self.used_encoders],
            prior_encoder=None,
            text_embeddings=None,
        )

    def save(self, folder: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Write the model as `model.json` and `tensors.safetensors`.

        Args:
            folder: Where to write them. In a run's folder they go into `model/`. Any other files there stay.
            overwrite: Whether to replace a model that is there already.
        """
        target = model_folder(folder)
        require_room(target, overwrite)
        write_model(target, *self.to_parts())
        if target != Path(folder).expanduser():
            log.warning(f"The figures and the page in {target.parent} are still those of the model that was replaced.")

    @classmethod
    def load(cls, folder: str | os.PathLike[str], device: torch.device | str = "cpu") -> Self:
        """Open a model that this release or an earlier one saved.

        Args:
            folder: The model's folder, or that of the run that made it.
            device: Where its tensors go.

        Returns:
            The model.
        """
        folder = model_folder(folder)
        description = read_description(folder)
        try:
            tensors = read_tensors(folder, description, device)
            return cls.from_parts(*with_settings_of_its_run(description, tensors, folder), f"The model in {folder}")
        except (FileNotFoundError, KeyError, TypeError) as error:
            raise FewShotError(f"The model in {folder} is damaged or incomplete: {brief(error)}") from error

    def to(self, device: torch.device) -> Self:
        """Return a copy of the model whose tensors are on `device`."""
        description, tensors = self.to_parts()
        return self.from_parts(description, {key: tensor.to(device) for key, tensor in tensors.items()})

    def to_parts(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Return the model as a description in JSON values, and its tensors by name."""
        settings, own = self.predictor.export()
        tensors = {_PREDICTOR + key: tensor for key, tensor in own.items()}
        tensors |= {_HELD_OUT + key: tensor for key, tensor in self.predictor.held_out.tensors().items()}
        if self.text_embeddings is not None:
            tensors["text_embeddings"] = self.text_embeddings
        if self.validation is not None:
            tensors.update(zip(_VALIDATION, self.validation, strict=True))
        description = {
            "format_version": FORMAT_VERSION,
            "written_by": f"fewshot_gp {__version__}",
            "method": self.method,
            "predictor": self.predictor.kind,
            "settings": settings,
            "encoders": [
                {"name": x.name, "weights_sha256": x.weights_sha256, "revision": x.revision} for x in self.encoders
            ],
            "encoding": asdict(self.encoding),
            "train_crops": self.train_crops,
            "prior_encoder": self.prior_encoder,
            "parameters": self.parameters,
            "policy": asdict(self.policy),
            "classes": self.classes,
            "columns": self.columns,
            "scored_classes": self.scored_classes,
            "templates": self.templates,
            "images": [asdict(image) for image in self.images],
        }
        return description, tensors

    @classmethod
    def from_parts(cls, description: dict[str, Any], tensors: dict[str, Tensor], name: str = "The model") -> Self:
        """Build a model from what `to_parts` returned, in this release or an earlier one.

        Args:
            description: Its JSON values.
            tensors: Its tensors, on the device where it is to run.
            name: What an error message calls it.

        Returns:
            The model.
        """
        description = upgrade_description(description, lambda encoder: with_plain_gelu(encoder) != encoder)
        kind = description["predictor"]
        if not knows(kind, PREDICTORS):
            raise FewShotError(f"{name} needs the method {description['method']}. {REMEDY}")
        predictor = PREDICTORS[kind].restore(description["settings"], _under(_PREDICTOR, tensors))
        predictor.held_out = HeldOut.from_tensors(_under(_HELD_OUT, tensors))
        features, labels = _VALIDATION
        return cls(
            method=description["method"],
            predictor=predictor,
            classes=description["classes"],
            encoders=[EncoderRecord(**encoder) for encoder in description["encoders"]],
            prior_encoder=description["prior_encoder"],
            text_embeddings=tensors.get("text_embeddings"),
            parameters=description["parameters"],
            policy=Policy(**description["policy"]),
            images=[ImageRecord(**image) for image in description["images"]],
            templates=description["templates"],
            validation=(tensors[features], tensors[labels]) if features in tensors else None,
            encoding=EncodingSettings(**description["encoding"]),
            train_crops=description["train_crops"],
            columns=description["columns"],
            scored_classes=description["scored_classes"],
        )


def _under(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {key.removeprefix(prefix): tensor for key, tensor in tensors.items() if key.startswith(prefix)}
