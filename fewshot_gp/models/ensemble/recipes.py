"""The GP ensemble's settings, shared by its LightningModule and its estimator."""

import logging
from dataclasses import asdict, dataclass
from typing import Any, Literal, get_args

from fewshot_gp._util.discovery import find
from fewshot_gp.errors import FewShotError, choose, require_at_least, require_positive
from fewshot_gp.gp.deep_kernels import BASE_KERNELS
from fewshot_gp.gp.kernels import RADIAL_KERNELS
from fewshot_gp.models.ensemble.choosing import choose_selection
from fewshot_gp.models.ensemble.paper import Kernel, Lengths, Mean, Objective
from fewshot_gp.models.ensemble.paper_tuner import PaperTuner
from fewshot_gp.models.ensemble.tuner import EnsembleTuner
from fewshot_gp.models.inputs import checked_positions
from fewshot_gp.models.memory import ProblemSize
from fewshot_gp.models.predictor import Tuner
from fewshot_gp.records import Examples

log = logging.getLogger(__name__)

RecipeName = Literal["default", "paper"]

# Autograd keeps every intermediate matrix of a kernel's formula. Matérn has the most, and needs 5.1 times the memory.
_AUTOGRAD_FACTOR = 6
_CHOICES = {"recipe": RecipeName, "mean": Mean, "lengths": Lengths, "objective": Objective}
_ROLES = ("middle_layers", "optional_encoders", "text_encoders")


@dataclass(frozen=True)
class Recipe:
    """Exact GP regression with one kernel for each encoder, and the zero-shot classifier in the prior mean.

    Args:
        recipe: `default` needs no validation set and no strong prior. `paper` is the published recipe.
        steps: The number of tuning steps. By default at most 30 of L-BFGS, or 100 of Adam for the paper's recipe.
        lr: Paper only: Adam's learning rate, 0.01 by default.
        mean: Paper only: the prior mean. By default clip if there is a zero-shot classifier, else zero.
        kernel: The base kernel: rbf by default; or laplacian, matern, cosine, polynomial, or a plugin's.
        lengths: Paper only: vector, the default, learns a length for each feature, and scalar one for each encoder.
        objective: Paper only: the likelihood to tune on. By default predictive, if any row can be held out.
        middle_layers: The positions, from 0, of the encoders that are another's middle layers. Their weight has a prior
            of its own. By default, those whose name starts with `layers:`, `centre:` or `early:`.
        optional_encoders: The positions of the costly encoders that read text. They are left out, with their zero-shot
            scores, if held-out images do as well without them. By default all such encoders; `[]` keeps them.
        text_encoders: The positions of the encoders that read text, and of their middle layers, which are calibrated
            differently at one shot. By default, those from open_clip or hf_clip.
    """

    recipe: RecipeName = "default"
    steps: int | None = None
    lr: float | None = None
    mean: Mean | None = None
    kernel: Kernel | None = None
    lengths: Lengths | None = None
    objective: Objective | None = None
    middle_layers: list[int] | None = None
    optional_encoders: list[int] | None = None
    text_encoders: list[int] | None = None

    def __post_init__(self) -> None:
        switches = self._switches()
        for key, value in (switches | {"recipe": self.recipe}).items():
            if key in _CHOICES:
                choose(key, str(value), dict.fromkeys(get_args(_CHOICES[key])))
        if self.recipe == "default" or self.kernel not in RADIAL_KERNELS:
            find("kernel", self.kernel or "rbf", BASE_KERNELS)
        require_at_least(1, "model", steps=switches.get("steps", 1))
        require_positive("model", lr=switches.get("lr", 1))
        paper_only = [key for key in switches if key not in ("steps", "kernel")]
        if self.recipe == "default" and paper_only:
            raise FewShotError(f"{paper_only[0]} is a switch of the paper's recipe. Set recipe to paper, or remove it.")

    @property
    def uses_validation(self) -> bool:
        """Whether the recipe uses a validation set, as only the paper's does."""
        return self.recipe == "paper"

    @property
    def uses_views(self) -> bool:
        """Whether the recipe learns from altered copies of the training images, as only the default one does."""
        return self.recipe == "default"

    def bytes_needed(self, size: ProblemSize) -> int:
        """Estimate the peak memory, in bytes, of fitting a problem of the given `size`."""
        by_autograd = (self.kernel or "rbf") not in (RADIAL_KERNELS if self.recipe == "paper" else ["rbf"])
        size = size._replace(validation_rows=0) if self.objective == "marginal" else size
        needed = default_recipe_bytes(size) if self.recipe == "default" else paper_recipe_bytes(size)
        return needed * (_AUTOGRAD_FACTOR if by_autograd else 1)

    def tuner(self, train: Examples, validation: Examples | None, seed: int) -> Tuner:
        """Build the tuner for these settings, after leaving out exact copies among the training rows.

        Args:
            train: The training rows.
            validation: The validation rows, or None. Only the paper's recipe uses them.
            seed: Seeds the initial lengths of the paper's recipe.

        Returns:
            A tuner that has taken no step yet.
        """
        if train.features.prior is None and self.mean is None:
            log.warning("With no encoder that reads text and no prior scores, the zero-shot prior mean is zero.")
        # A held-out row whose copy is trained on is always right, and would make the model far too sure.
        rows = len(train.labels)
        train = train.without_copies()
        if copies := rows - len(train.labels):
            log.warning(f"{copies:,} of the {rows:,} training rows are exact copies of others, and are left out.")
        middle = checked_positions(self.middle_layers or (), train.features)
        optional = checked_positions(self.optional_encoders or (), train.features, "optional_encoders")
        reading_text = checked_positions(self.text_encoders or (), train.features, "text_encoders")
        if self.recipe == "paper":
            return PaperTuner(train, validation, seed, **self._switches())
        selection = choose_selection(train, middle, optional)
        return EnsembleTuner(
            train, **self._switches(), middle_layers=middle, selection=selection, text_encoders=reading_text
        )

    def _switches(self) -> dict[str, Any]:
        """Return the settings that were given and that a tuner takes as they are."""
        given = {key: value for key, value in asdict(self).items() if value is not None}
        return {key: value for key, value in given.items() if key not in ("recipe", *_ROLES)}


def default_recipe_bytes(size: ProblemSize) -> int:
    """Estimate the default recipe's peak memory, in bytes, for a problem of the given `size`.

    The peak holds a fold's cosines with its kernel and Cholesky factor, or else the final kernel with its factor.
    """
    n = size.rows
    encoders = len(size.widths)
    numbers = (0.75 * encoders + 2.5) * n * n + 4 * n * sum(size.widths) + (16 + encoders) * n * size.classes
    return int(numbers * size.itemsize)


def paper_recipe_bytes(size: ProblemSize) -> int:
    """Estimate the peak memory of the paper's recipe, in bytes, for a problem of the given `size`.

    The peak holds half a matrix of slopes for each encoder, with the kernel, its Cholesky factor and its gradient.
    """
    n = size.rows + size.validation_rows
    numbers = (0.57 * len(size.widths) + 3.5) * n * n + 4 * n * sum(size.widths) + 10 * n * size.classes
    return int(numbers * size.itemsize)
