"""Fitting on frozen features, one step at a time."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

from torch import nn
from torch.optim import Optimizer

from fewshot_gp.predictors.base import FeaturePredictor


class Tuner(nn.Module, ABC):
    """Holds the parameters being tuned. A Lightning module and a plain loop drive the same steps.

    Attributes:
        steps: The most steps that it takes; at least 1.
        converged: Set once further steps would change nothing that matters.
        remembered: The other attributes that steps change, apart from parameters. They hold tensors and plain values.
    """

    steps: int
    converged: bool = False
    remembered: ClassVar[tuple[str, ...]] = ()

    def progress(self) -> dict[str, Any]:
        """What a checkpoint needs beside the parameters and the optimizer."""
        return {name: getattr(self, name) for name in ("converged", *self.remembered)}

    def resume(self, progress: dict[str, Any]) -> None:
        vars(self).update(progress)

    def make_optimizer(self) -> Optimizer | None:
        """None for a search that follows no gradient."""
        return None

    @abstractmethod
    def step(self, optimizer: Any) -> dict[str, float]:
        """Take one step, with one call of `optimizer.step` if it made one. Returns values to log."""

    @abstractmethod
    def predictor(self) -> FeaturePredictor:
        """The calibrated model at the current parameters."""

    def fit(self) -> FeaturePredictor:
        """Take all the steps."""
        optimizer = self.make_optimizer()
        for _ in range(self.steps):
            self.step(optimizer)
            if self.converged:
                break
        return self.predictor()
