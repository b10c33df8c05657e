"""CDKT's settings: the paper's, and the default that validation episodes chose."""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

from fewshot_gp._util.discovery import find
from fewshot_gp.errors import FewShotError, choose, require_at_least, require_positive
from fewshot_gp.gp.deep_kernels import BASE_KERNELS
from fewshot_gp.models.episodic import AVERAGE_STEPS

Objective = Literal["ml", "pl"]
Bound = Literal["augmented", "gaussian"]
Average = Literal["probabilities", "logs"]

_CHOICES = {"objective": Objective, "ml_bound": Bound, "pl_average": Average}


@dataclass(frozen=True)
class Settings:
    """All of CDKT's settings. The defaults are the paper's, and the arguments of `CDKT` say what each means."""

    objective: Objective = "ml"
    ml_bound: Bound = "augmented"
    pl_average: Average = "logs"
    kernel: str = "cosine"
    temperature: float = 0.2
    prior_mean: float = 0.0
    learn_prior_mean: bool = False
    batch_norm: bool = False
    balance_classes: bool = False
    train_sweeps: int = 2
    test_sweeps: int = 30
    samples: int = 1000
    lr: float | None = None
    kernel_lr: float = 1e-4
    weight_decay: float = 0.0
    average_steps: int = 0
    adapt_to_support: bool = False
    average_mirrored: bool = False

    def __post_init__(self) -> None:
        for key, choices in _CHOICES.items():
            choose(key, getattr(self, key), dict.fromkeys(get_args(choices)))
        find("kernel", self.kernel, BASE_KERNELS)
        require_positive("model", temperature=self.temperature)
        require_at_least(1, "model", train_sweeps=self.train_sweeps, test_sweeps=self.test_sweeps, samples=self.samples)
        require_at_least(0, "model", kernel_lr=self.kernel_lr)
        if not math.isfinite(self.prior_mean):
            raise FewShotError(f"model.prior_mean must be a finite number, but it is {self.prior_mean}.")


RECIPES = {
    "default": Settings(
        ml_bound="gaussian",
        pl_average="probabilities",
        prior_mean=-2.0,
        balance_classes=True,
        test_sweeps=2,  # Sweeping on to convergence loses up to 10 points where the features are much alike.
        samples=256,
        average_steps=AVERAGE_STEPS,
    ),
    "paper": Settings(),
}


def settle(recipe: str, **switches: Any) -> Settings:
    """Return the settings of `recipe`, with each of the `switches` that is not None in place of its own."""
    given = {key: value for key, value in switches.items() if value is not None}
    settings = replace(choose("recipe", recipe, RECIPES), **given)
    if recipe == "default" and settings.objective == "pl":  # ML spreads the features out by itself, and PL does not.
        settings = replace(settings, batch_norm=given.get("batch_norm", True))
    idle = "pl_average" if settings.objective == "ml" else "ml_bound"
    if idle in given:
        raise FewShotError(f"model.{idle} does not apply to the objective {settings.objective}. Remove it.")
    return settings
