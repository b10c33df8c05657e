"""What turns features into judgements: a model that knows its classes, or an episodic one beside a support set."""

import functools
import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from typing_extensions import override

from fewshot_gp.api.recalibration import Recalibration, calibrate_on_episodes, calibrate_on_stored_features
from fewshot_gp.calibration.decisions import HeldOut, with_shares
from fewshot_gp.calibration.folds import cross_validation_folds
from fewshot_gp.calibration.shares import Reliability
from fewshot_gp.calibration.shift import ShiftTest
from fewshot_gp.gp.kernels import unit
from fewshot_gp.models.episodic import EpisodicPredictor
from fewshot_gp.models.inputs import checked
from fewshot_gp.models.memory import require_memory
from fewshot_gp.models.predictor import FeaturePredictor
from fewshot_gp.records import Features, ImageRecord, Tasks
from fewshot_gp.saved import SavedModel

log = logging.getLogger(__name__)

_FOLDS = 5
_FEWEST_HELD_OUT = 10
# Up to 25 images, folds of the support set calibrated worse than validation classes, even of another domain.
_ENOUGH_HELD_OUT = 40


class Judgement(NamedTuple):
    """What a model makes of M images, before any threshold is applied.

    Attributes:
        probabilities: Of the C classes, [M, C].
        variance: The posterior variance [M], if the method has one.
        influence: How much each of the N labelled images weighs in each answer [M, N], if the method can tell.
    """

    probabilities: Tensor
    variance: Tensor | None
    influence: Tensor | None


class Head(ABC):
    """Turns images' features into a `Judgement`.

    Attributes:
        classes: The class names.
        images: The labelled images.
        held_out: What the thresholds for abstaining and for sets come from.
        calibrated: Whether the probabilities were fitted to held-out images of a task like this one.
    """

    classes: list[str]
    images: list[ImageRecord]
    held_out: HeldOut
    calibrated: bool

    @abstractmethod
    def judge(self, encoded: Sequence[Tensor]) -> Judgement:
        """Judge M images from their features, `encoded` as one [M, D] for each encoder."""

    def reliability(self) -> Reliability:
        """Return what the held-out images say of the model's errors."""
        return Reliability.of(self.held_out.accuracy, len(self.images) or math.inf)

    def shift_test(self) -> ShiftTest:
        """Return a new test of whether a batch of images is unlike the labelled ones."""
        variances = self.held_out.variance
        held_out = 0 if variances is None else min(float(variances.weights.sum()), len(self.images) or math.inf)
        return ShiftTest(held_out, len(self.classes))


class FittedHead(Head):
    """The head of a `model` that was fitted on its classes. It takes the features of the model's `used_encoders`."""

    def __init__(self, model: SavedModel) -> None:
        self.model = model = model.for_predicting()
        self.predictor = cast(FeaturePredictor, model.predictor)
        self.classes = [str(name) for name in model.classes]
        self.images = model.images
        self.held_out = model.predictor.held_out
        self.calibrated = self.held_out.confidence is not None

    @override
    def judge(self, encoded: Sequence[Tensor]) -> Judgement:
        features = Features.with_prior(encoded, self.model.prior_encoder, self.model.text_embeddings)
        found = self.predictor.predict(checked(features, len(self.classes)))
        influence = self.predictor.influence(features) if self.images else None
        return Judgement(found.probabilities, found.uncertainty if self.predictor.has_variance else None, influence)


class KnownSharesHead(Head):
    """An `inner` head whose probabilities and thresholds allow for the classes' known `shares` [C]."""

    def __init__(self, inner: Head, shares: Tensor) -> None:
        self.inner = inner
        self.shares = shares
        self.classes = inner.classes
        self.images = inner.images
        self.held_out = inner.held_out.with_shares(shares)
        self.calibrated = inner.calibrated

    @override
    def judge(self, encoded: Sequence[Tensor]) -> Judgement:
        found = self.inner.judge(encoded)
        return found._replace(probabilities=with_shares(found.probabilities, self.shares))


class SupportHead(Head):
    """The head of an episodic model with a support set. A support image's influence is its cosine with the query.

    Args:
        model: The model.
        classes: The class names.
        images: The N support images.
        support: Their embeddings, [N, D].
        labels: Their classes, [N].
    """

    @torch.no_grad()
    def __init__(
        self, model: SavedModel, classes: list[str], images: list[ImageRecord], support: Tensor, labels: Tensor
    ) -> None:
        self.predictor = cast(EpisodicPredictor, model.predictor)
        self.classes = classes
        self.images = images
        self.support = support
        self.labels = labels
        require_memory(
            self.predictor.bytes_needed(len(labels), len(classes)),
            f"A support set of {len(labels):,} images in {len(classes):,} classes",
            "Use fewer images a class, or the GP ensemble.",
            support.device,
        )
        tasks = self.tasks()
        self._outputs = self.predictor.given(tasks)
        stored = self.predictor.calibration
        own = Recalibration(1.0 if stored is None else stored.temperature, self.predictor.held_out)
        fitting = own if self.predictor.is_calibrated_for(tasks) else self._calibrate(model.validation)
        self.calibrated = fitting is not None
        self._calibration = fitting or own
        self.temperature, self.held_out = self._calibration

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_outputs"}

    @functools.cached_property
    def _outputs(self) -> Any:
        return self.predictor.given(self.tasks())

    @override
    @torch.no_grad()
    def judge(self, encoded: Sequence[Tensor]) -> Judgement:
        query = self.predictor.embed(encoded[0])
        scores, _, variance = self._outputs(query[None])
        variance = None if variance is None else variance[0].double()
        support, query = map(unit, self.predictor.comparable(self.support, query))
        return Judgement(self._calibration.probabilities(scores[0]), variance, query @ support.mT)

    def tasks(self) -> Tasks:
        """Return the whole support set as one episode without queries."""
        return self._tasks(torch.ones_like(self.labels, dtype=torch.bool))

    def _tasks(self, kept: Tensor) -> Tasks:
        return Tasks(self.support[None, kept], self.labels[None, kept], self.support[None, ~kept], len(self.classes))

    def _calibrate(self, validation: tuple[Tensor, Tensor] | None) -> Recalibration | None:
        counts = self.labels.bincount()
        can_be_held_out = counts[self.labels] > 1
        found = None
        source = "the model's own validation classes"
        if can_be_held_out.sum() < _ENOUGH_HELD_OUT:
            found = calibrate_on_stored_features(self.predictor, validation, counts.tolist())
        if found is None and can_be_held_out.sum() >= _FEWEST_HELD_OUT:
            masks = cross_validation_folds(self.labels, can_be_held_out, _FOLDS)
            found = calibrate_on_episodes(self.predictor, [(self._tasks(~mask), self.labels[mask]) for mask in masks])
            source = "folds of the support set"
        if found is not None:
            log.info(f"The model was calibrated for other ways or shots. Calibrating it again, on {source}.")
        return found
