"""The record that every method returns, and what every predictor can do."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple, Self

from torch import Tensor

from fewshot_gp.calibration.decisions import HeldOut
from fewshot_gp.gp.examples import Features


class Prediction(NamedTuple):
    """Predictions for M images over C classes. The label is the largest score.

    Attributes:
        scores: The method's own scale, such as a GP's posterior mean, [M, C].
        raw_probabilities: The method's confidence before calibration, [M, C]. Rows need not sum to 1.
        probabilities: Calibrated, float64 [M, C].
        uncertainty: A GP's posterior variance; for other methods, 1 − confidence. Float64 [M].
        item: The test item of each row: an image's number, or its episode's. [M].
    """

    scores: Tensor
    raw_probabilities: Tensor
    probabilities: Tensor
    uncertainty: Tensor
    item: Tensor


PREDICTORS: dict[str, type["Predictor"]] = {}
"""Every kind that has been imported."""


class Predictor(ABC):
    """A fitted model that can be written as JSON and tensors."""

    kind: ClassVar[str]
    """The name in saved models. It never changes."""

    has_variance: ClassVar[bool] = False
    """Whether its `uncertainty` is a posterior variance."""

    held_out = HeldOut()
    """What its thresholds for abstaining and for sets come from. Whoever calibrates it sets this."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "kind" in vars(cls) and PREDICTORS.setdefault(cls.kind, cls).__qualname__ != cls.__qualname__:
            raise TypeError(f"The kind '{cls.kind}' is {PREDICTORS[cls.kind].__name__}'s. Choose another.")

    @abstractmethod
    def export(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """The settings and tensors that `restore` takes."""

    @classmethod
    @abstractmethod
    def restore(cls, settings: dict[str, Any], tensors: dict[str, Tensor]) -> Self:
        """The predictor again, on the tensors' device."""


class FeaturePredictor(Predictor):
    """A classifier of frozen features, over the classes that it was fitted on."""

    @abstractmethod
    def predict(self, features: Features, item: Tensor | None = None) -> Prediction:
        """Classify M rows. `item` [M] numbers them, from 0 by default."""

    def influence(self, features: Features) -> Tensor | None:
        """How much each of the N distinct training rows weighs in M predictions, [M, N]; None if it keeps no rows."""
        return None
