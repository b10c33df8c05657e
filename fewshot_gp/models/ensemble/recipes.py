"""The GP ensemble's settings, shared by its LightningModule and its estimator."""

import logging
from dataclasses import asdict, dataclass
from typing import Any, Literal, get_args

from fewshot_gp.errors import FewShotError, choose, require_at_least, require_positive
from fewshot_gp.models.ensemble.paper import Kernel, Lengths, Mean, Objective
from fewshot_gp.models.ensemble.paper_tuner import PaperTuner
from fewshot_gp.models.ensemble.tuner import EnsembleTuner
from fewshot_gp.models.memory import ProblemSize
from fewshot_gp.models.predictor import Tuner
from fewshot_gp.records import Examples

log = logging.getLogger(__name__)

RecipeName = Literal["default", "paper"]

_CHOICES = {"recipe": RecipeName, "mean": Mean, "kernel": Kernel, "lengths": Lengths, "objective": Objective}


@dataclass(frozen=True)
class Recipe:
    """A recipe and its switches. None leaves a switch to the recipe."""

    recipe: RecipeName = "default"
    steps: int | None = None
    lr: float | None = None
    mean: Mean | None = None
    kernel: Kernel | None = None
    lengths: Lengths | None = None
    objective: Objective | None = None

    def __post_init__(self) -> None:
        switches = self._switches()
        for key, value in (switches | {"recipe": self.recipe}).items():
            if key in _CHOICES:
                choose(key, str(value), dict.fromkeys(get_args(_CHOICES[key])))
        require_at_least(1, "model", steps=switches.get("steps", 1))
        require_positive("model", lr=switches.get("lr", 1))
        if self.recipe == "default" and (paper_only := [key for key in switches if key != "steps"]):
            raise FewShotError(f"{paper_only[0]} is a switch of the paper's recipe. Set recipe to paper, or remove it.")

    @property
    def uses_validation(self) -> bool:
        return self.recipe == "paper"

    def bytes_needed(self, size: ProblemSize) -> int:
        if self.recipe == "default":
            return default_recipe_bytes(size)
        return paper_recipe_bytes(size._replace(validation_rows=0) if self.objective == "marginal" else size)

    def tuner(self, train: Examples, validation: Examples | None, seed: int) -> Tuner:
        # A held-out row whose copy is trained on is always right, and would make the model far too sure.
        rows, train = len(train.labels), train.without_copies()
        if copies := rows - len(train.labels):
            log.warning(f"{copies:,} of the {rows:,} training rows are exact copies of others, and are left out.")
        if self.recipe == "default":
            return EnsembleTuner(train, **self._switches())
        return PaperTuner(train, validation, seed, **self._switches())

    def _switches(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if value is not None and key != "recipe"}


def default_recipe_bytes(size: ProblemSize) -> int:
    """The peak: a fold's cosines and its kernel with the factor, or else the final kernel with its factor."""
    n, encoders = size.rows, len(size.widths)
    numbers = (0.75 * encoders + 2.5) * n * n + 4 * n * sum(size.widths) + (10 + encoders) * n * size.classes
    return int(numbers * size.itemsize)


def paper_recipe_bytes(size: ProblemSize) -> int:
    """The peak: half a matrix of slopes an encoder, with the kernel, its factor and the gradient."""
    n = size.rows + size.validation_rows
    numbers = (0.57 * len(size.widths) + 3.5) * n * n + 4 * n * sum(size.widths) + 10 * n * size.classes
    return int(numbers * size.itemsize)
