"""What every predictor can do, and fitting one on frozen features a step at a time."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, Self

from torch import Tensor, nn
from torch.optim import Optimizer

from fewshot_gp.calibration.decisions import HeldOut
from fewshot_gp.records import Features, Prediction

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
        if "kind" in vars(cls):
            known = PREDICTORS.setdefault(cls.kind, cls)
            if known.__qualname__ != cls.__qualname__:
                raise TypeError(f"The kind '{cls.kind}' is {known.__name__}'s. Choose another.")
            if known.__module__ == cls.__module__:  # A notebook's cell has been run again.
                PREDICTORS[cls.kind] = cls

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
        self.take_steps()
        return self.predictor()

    def take_steps(self) -> None:
        """All of them."""
        optimizer = self.make_optimizer()
        for _ in range(self.steps):
            self.step(optimizer)
            if self.converged:
                break
