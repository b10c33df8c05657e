"""The GP ensemble as a LightningModule. The method itself is in `models/ensemble/`."""

import logging
from dataclasses import asdict, replace
from typing import Any, cast

import torch
from pytorch_lightning import Trainer
from torch import Tensor
from typing_extensions import override

from fewshot_gp.api.fitting import ENSEMBLE, Fit, with_encoder_roles
from fewshot_gp.api.learning_curve import learning_curve
from fewshot_gp.errors import DEPARTURE
from fewshot_gp.features.sources import ImageSource
from fewshot_gp.methods.frozen import FrozenFeatureMethod
from fewshot_gp.models.ensemble.paper import Kernel, Lengths, Mean, Objective, PaperPredictor
from fewshot_gp.models.ensemble.predictor import ExactGPPredictor
from fewshot_gp.models.ensemble.recipes import Recipe, RecipeName
from fewshot_gp.models.ensemble.tuner import EnsembleTuner
from fewshot_gp.models.memory import ProblemSize
from fewshot_gp.models.predictor import Tuner
from fewshot_gp.records import Examples
from fewshot_gp.saved import SavedModel

log = logging.getLogger(__name__)

_SHOWN = 10  # A picture of the kernel has so many classes, and so many images of each.


class GPEnsemble(FrozenFeatureMethod):
    """Exact GP regression on frozen features, with one kernel for each encoder and a zero-shot prior mean.

    Args:
        recipe: `default` needs no validation set and no strong prior. `paper` is the published recipe.
        steps: The most tuning steps. By default 30 of L-BFGS, or the paper's 100 of Adam.
        lr: Adam's learning rate in the paper's recipe. By default 0.01.
        mean: The prior mean in the paper's recipe. By default clip if there is a zero-shot classifier, or else zero.
        kernel: The base kernel: rbf by default; or laplacian, matern, cosine, polynomial, or a plugin's.
        lengths: Whether the paper's recipe has a length scale for each feature, as by default, or for each encoder.
        objective: The likelihood that the paper's recipe maximises. By default predictive, if any row can be held out.
        middle_layers: The positions, from 0, of the encoders that are another's middle layers. Their weight has a prior
            of its own. By default, those whose name starts with `layers:`, `centre:` or `early:`.
        optional_encoders: The positions of the costly encoders that read text. They are left out, with their zero-shot
            scores, if held-out images do as well without them. By default all such encoders; `[]` keeps them.
        text_encoders: The positions of the encoders that read text, and of their middle layers, which are calibrated
            differently at one shot. By default, those from open_clip or hf_clip.

    Examples:
        ```python
        data = FeatureDataModule("features", path="features.npz", shots=4)
        model = GPEnsemble()
        trainer = pl.Trainer(max_epochs=1)
        trainer.fit(model, datamodule=data)
        trainer.test(model, datamodule=data)
        model.save_model("model")
        ```
    """

    name = ENSEMBLE

    def __init__(
        self,
        recipe: RecipeName = "default",
        steps: int | None = None,
        lr: float | None = None,
        mean: Mean | None = None,
        kernel: Kernel | None = None,
        lengths: Lengths | None = None,
        objective: Objective | None = None,
        middle_layers: list[int] | None = None,
        optional_encoders: list[int] | None = None,
        text_encoders: list[int] | None = None,
    ) -> None:
        super().__init__()
        self.recipe = Recipe(
            recipe, steps, lr, mean, kernel, lengths, objective, middle_layers, optional_encoders, text_encoders
        )
        self.uses_validation = self.recipe.uses_validation
        self.uses_views = self.recipe.uses_views

    @override
    def bytes_needed(self, size: ProblemSize) -> int:
        return self.recipe.bytes_needed(size)

    @override
    def build_tuner(self, train: Examples, validation: Examples | None, seed: int) -> Tuner:
        return Recipe(**self._recipe_for_the_data()).tuner(train, validation, seed)

    @override
    def prepare_fit(self, trainer: Trainer | None) -> None:
        source = self.data.source
        has_other_prompts = isinstance(source, ImageSource) and source.sentences != "paper"
        is_begun = self.tuner is not None
        super().prepare_fit(trainer)
        if self.recipe.recipe == "paper" and self.data.training_set.zero_shot and has_other_prompts and not is_begun:
            log.warning(
                "The prompts are not the paper's sentences, so the figures are not comparable with its own.",
                extra=DEPARTURE,
            )

    @override
    def finished_model(self, tuner: Tuner) -> SavedModel:
        return replace(
            super().finished_model(tuner), parameters=self._recipe_for_the_data() | self.fitting().parameters()
        )

    @override
    def learning_curve(self) -> list[tuple[float, float, float, float]]:
        model = self.saved_model()
        train = cast(ExactGPPredictor, model.predictor).train
        parameters = {
            "recipe": "paper" if isinstance(model.predictor, PaperPredictor) else "default"
        } | model.parameters
        fit = Fit.of_ensemble(parameters, train.labels.device, finds_copies=False)
        return learning_curve(fit, train, None if self.data.cross_validated else self.data.test)

    @override
    def kernel_matrices(self) -> list[tuple[str, Tensor]]:
        test = self.data.loaded.sets["test"]
        labels = test.examples.labels
        shown = torch.cat([(labels == label).nonzero()[:_SHOWN, 0] for label in labels.unique()[:_SHOWN]])
        parts = cast(ExactGPPredictor, self.saved_model().predictor).kernel_matrices(
            test.examples.features.select(shown)
        )
        # An encoder that the model does not use has a matrix of zeros.
        return [(encoder.name, part) for encoder, part in zip(test.origin.encoders, parts, strict=True) if part.any()]

    def _recipe_for_the_data(self) -> dict[str, Any]:
        if self._data is None:  # `build_tuner` was called on rows of the caller's own, whose encoders have no names.
            return asdict(self.recipe)
        encoders = [encoder.name for encoder in self.data.training_set.origin.encoders]
        return with_encoder_roles(asdict(self.recipe), encoders)

    @override
    def _upgrade_tuning(self, stored: dict[str, Any]) -> bool:
        tuner = self.tuner
        if not isinstance(tuner, EnsembleTuner):
            return False
        # The recipe's priors have changed, and with them the meaning of the stored point. The same rows tune it again.
        tuner.take_steps()
        stored["state_dict"] = self.state_dict()
        stored["tuner"] = tuner.progress() | {"converged": True}
        return True
