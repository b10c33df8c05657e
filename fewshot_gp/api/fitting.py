"""From features to a model. The train command, the Python classes and the labelling page all fit through this."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields, replace
from typing import Any, NamedTuple

import torch

from fewshot_gp.calibration.groups import with_near_copies
from fewshot_gp.encoders.registry import middle_layers, text_encoders
from fewshot_gp.errors import choose, listing
from fewshot_gp.features.feature_set import FeatureOrigin, FeatureSet, ZeroShot
from fewshot_gp.models.ensemble.named import NamedClassesPredictor
from fewshot_gp.models.ensemble.recipes import Recipe
from fewshot_gp.models.inputs import checked
from fewshot_gp.models.memory import ProblemSize, require_fit
from fewshot_gp.models.predictor import FeaturePredictor, Predictor, Tuner
from fewshot_gp.records import Examples, ImageRecord
from fewshot_gp.saved import SavedModel

log = logging.getLogger(__name__)

ENSEMBLE = "gp_ensemble"
DTYPES = {"float32": torch.float32, "float64": torch.float64}
# Users are warned if under this share of their images is independent. A few in a hundred always look like copies.
_INDEPENDENT_SHARE = 0.9


class Fit(NamedTuple):
    """How one method is fitted on frozen features.

    Attributes:
        bytes_needed: Estimates the peak memory of a job.
        build_tuner: Makes the method's `Tuner` from training rows, any validation rows, and the seed.
        device: Where it computes.
        dtype: How precisely.
        seed: Decides its random numbers.
        finds_copies: Whether to group near copies first. If not, the rows' groups are taken as they are.
    """

    bytes_needed: Callable[[ProblemSize], int]
    build_tuner: Callable[[Examples, Examples | None, int], Tuner]
    device: torch.device
    dtype: torch.dtype
    seed: int
    finds_copies: bool = True

    @staticmethod
    def of_ensemble(parameters: Mapping[str, Any], device: torch.device, finds_copies: bool = True) -> "Fit":
        """Return the fit of the GP ensemble.

        Args:
            parameters: The arguments of `GPEnsembleClassifier`, as a saved model keeps them. Any may be left out.
            device: Where it computes.
            finds_copies: Whether to group near copies first.
        """
        recipe = Recipe(**{key.name: parameters[key.name] for key in fields(Recipe) if key.name in parameters})
        dtype = choose("dtype", parameters.get("dtype", "float32"), DTYPES)
        return Fit(recipe.bytes_needed, recipe.tuner, device, dtype, parameters.get("random_state") or 0, finds_copies)

    def parameters(self) -> dict[str, Any]:
        """Return the precision and the seed, as `GPEnsembleClassifier`'s arguments."""
        return {"dtype": str(self.dtype).removeprefix("torch."), "random_state": self.seed}

    def admit(self, size: ProblemSize) -> None:
        """Refuse a job of this `size` if it cannot fit in memory."""
        size = size._replace(itemsize=self.dtype.itemsize)
        require_fit(self.bytes_needed(size), size, self.device)

    def tuner(self, train: Examples, validation: Examples | None = None) -> Tuner:
        """Check the `train` and `validation` rows, and return the `Tuner` whose steps fit them."""
        for rows in filter(None, (train, validation)):
            checked(rows.features, rows.classes)
        self.admit(ProblemSize.of(train, validation))
        held = None if validation is None else validation.to(self.device, self.dtype)
        train = train.to(self.device, self.dtype)
        if self.finds_copies:
            train = with_near_copies(train)
        count = len(train.group_numbers().unique())
        # Looking for exact copies reads every row, and cannot matter unless the first test passes.
        if count < _INDEPENDENT_SHARE * len(train.labels) and count < _INDEPENDENT_SHARE * len(train.distinct_rows()):
            log.warning(
                f"The {len(train.labels):,} training images count as {count:,} independent ones, since some are near "
                "copies or of one group. Those stay together in every fold."
            )
        return self.build_tuner(train, held, self.seed)

    def predictor(
        self, train: Examples, validation: Examples | None = None, usual_scale: float | None = None
    ) -> FeaturePredictor:
        """Take all the tuner's steps in a plain loop, and return the calibrated predictor.

        Args:
            train: The training rows. A class may have none, if it has zero-shot scores.
            validation: Rows to tune on, for a method that uses them.
            usual_scale: The usual factor from zero-shot scores to logits, for classes without rows.
        """
        if not train.counts().all():
            return NamedClassesPredictor.fit(train.to(self.device, self.dtype), self.predictor, usual_scale)
        with torch.inference_mode(False), torch.enable_grad(), torch.autocast(self.device.type, enabled=False):
            return self.tuner(train, validation).fit()


def with_encoder_roles(parameters: Mapping[str, Any], encoders: Sequence[str]) -> dict[str, Any]:
    """Return the ensemble's `parameters`, with any unset roles filled in from the names of the `encoders`.

    The roles are `middle_layers`, `optional_encoders` and `text_encoders`.
    """
    roles = {
        "middle_layers": middle_layers(encoders),
        "optional_encoders": text_encoders(encoders),
        "text_encoders": text_encoders(encoders),
    }
    return {**parameters} | {key: found for key, found in roles.items() if found and parameters.get(key) is None}


def fit_ensemble(train: FeatureSet, parameters: Mapping[str, Any], device: torch.device) -> SavedModel:
    """Fit the GP ensemble.

    Args:
        train: The training images' features, with their near copies grouped.
        parameters: The arguments of `GPEnsembleClassifier`. Any may be left out.
        device: Where it computes.
    """
    parameters = with_encoder_roles(parameters, [encoder.name for encoder in train.origin.encoders])
    # A class without images is known only by its zero-shot scores, so their encoder has to run anyway.
    keeping_all: dict[str, Any] = {} if train.examples.counts().all() else {"optional_encoders": []}
    fit = Fit.of_ensemble(parameters | keeping_all, device, finds_copies=False)
    model = as_saved_model(ENSEMBLE, fit.predictor(train.examples), train)
    return replace(model, parameters=parameters | fit.parameters())


def as_saved_model(method: str, predictor: Predictor, train: FeatureSet) -> SavedModel:
    """Return the `predictor` that a `method` fitted on `train`, with all that it takes to read new images."""
    encoder, embeddings, templates = train.zero_shot or (None, None, None)
    model = SavedModel(
        method,
        predictor,
        classes=list(train.classes),
        encoders=list(train.origin.encoders),
        prior_encoder=encoder,
        text_embeddings=embeddings,
        images=[train.records[row] for row in train.examples.distinct_rows()] if train.records else [],
        templates=templates,
        encoding=train.origin.encoding,
        train_crops=train.origin.crops,
    )
    unused = [record.name for number, record in enumerate(model.encoders) if number not in model.used_encoders]
    if unused:
        log.info(f"The held-out images do as well without {listing(unused)}, so predicting skips it, and is faster.")
    return model


def training_set(model: SavedModel, rows: Examples) -> FeatureSet:
    """Return the features that `model` was fitted on, given the `rows` that its predictor keeps."""
    origin = FeatureOrigin(model.encoders, model.encoding, model.train_crops)
    zero_shot = None
    if model.prior_encoder is not None and model.text_embeddings is not None:
        zero_shot = ZeroShot(model.prior_encoder, model.text_embeddings.cpu(), model.templates)
    records = model.images or [ImageRecord(f"training row {row}", None) for row in range(len(rows.labels))]
    return FeatureSet(rows, [str(name) for name in model.classes], origin, zero_shot, records)
