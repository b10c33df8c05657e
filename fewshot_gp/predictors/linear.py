"""A linear classifier of the encoders' joined features, and a tuner that picks one setting on held-out rows."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from torch.optim import Optimizer

from fewshot_gp.calibration.decisions import HeldOut
from fewshot_gp.calibration.fitting import fit_temperature
from fewshot_gp.calibration.links import log_softmax_link
from fewshot_gp.gp.ensemble.folds import make_folds
from fewshot_gp.gp.examples import Examples, Features
from fewshot_gp.gp.kernels import unit
from fewshot_gp.predictors.base import FeaturePredictor, Prediction
from fewshot_gp.predictors.tuner import Tuner

log = logging.getLogger(__name__)


def joined(features: Features) -> Tensor:
    """Each encoder's unit rows side by side, [M, Σ D_e]."""
    return torch.cat([unit(x) for x in features.encoded], 1)


@dataclass
class LinearPredictor(FeaturePredictor):
    """Scores `x · weight + bias` of joined features, with `weight` [D, C], and `p = softmax(scores / temperature)`."""

    kind = "linear"

    weight: Tensor
    bias: Tensor
    temperature: float = 1.0

    def predict(self, features: Features, item: Tensor | None = None) -> Prediction:
        scores = joined(features.to(self.weight.dtype)) @ self.weight + self.bias
        probabilities = log_softmax_link(scores.double(), self.temperature).exp()
        item = torch.arange(len(scores), device=scores.device) if item is None else item
        return Prediction(scores, scores.softmax(-1), probabilities, 1 - probabilities.amax(-1), item)

    def export(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        return {"temperature": self.temperature}, {"weight": self.weight, "bias": self.bias}

    @classmethod
    def restore(cls, settings: dict[str, Any], tensors: dict[str, Tensor]) -> Self:
        return cls(tensors["weight"], tensors["bias"], settings["temperature"])


class LinearSearch(Tuner):
    """A step scores one of `settings` on the validation set, or without one on folds of the training rows.

    The most accurate setting wins, and the earlier one on a tie. Its held-out scores give the temperature.
    """

    remembered = ("results",)

    def __init__(
        self,
        fit: Callable[[Examples, float], LinearPredictor],
        settings: Sequence[float],
        train: Examples,
        validation: Examples | None,
    ) -> None:
        super().__init__()
        self.fit_one, self.settings, self.train_set, self.validation = fit, settings, train, validation
        self.folds = [] if validation is not None else make_folds(train)
        self.steps = len(settings) if validation is not None or self.folds else 1
        self.results: list[tuple[float, float, dict[str, Tensor]]] = []  # Accuracy, temperature and held-out rows.

    def step(self, optimizer: Optimizer | None) -> dict[str, float]:
        train, setting = self.train_set, self.settings[len(self.results)]
        splits = [(train.select(~fold.held_out), train.select(fold.held_out)) for fold in self.folds]
        if self.validation is not None:
            splits = [(train, self.validation)]
        if not splits:
            return {}
        with torch.autocast(train.labels.device.type, enabled=False):
            scores = torch.cat([self.fit_one(kept, setting).predict(held.features).scores for kept, held in splits])
        labels = torch.cat([held.labels for _, held in splits])
        accuracy, temperature = float((scores.argmax(-1) == labels).double().mean()), fit_temperature(scores, labels)
        weights = torch.cat([fold.weights for fold in self.folds]) if self.folds else None
        probabilities = log_softmax_link(scores.double(), temperature).exp()
        self.results.append((accuracy, temperature, HeldOut.of(probabilities, labels, weights=weights).tensors()))
        return {"setting": setting, "held_out_accuracy": accuracy}

    def predictor(self) -> LinearPredictor:
        if not self.results:
            log.warning("With one image a class and no validation set, nothing is tuned, and nothing is calibrated.")
            return self.fit_one(self.train_set, self.settings[0])
        best = max(range(len(self.results)), key=lambda position: self.results[position][0])
        model = self.fit_one(self.train_set, self.settings[best])
        _, model.temperature, rows = self.results[best]
        model.held_out = HeldOut.from_tensors(rows)
        return model
