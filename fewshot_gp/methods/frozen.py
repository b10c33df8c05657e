"""The base class of methods that fit on frozen features and a prior."""

from abc import abstractmethod
from typing import Any, ClassVar, cast

import torch
from torch import Tensor
from torch.optim import Optimizer

from fewshot_gp.data.feature_data import FeatureBatch, FeatureData
from fewshot_gp.evaluation.callbacks import Outcome
from fewshot_gp.gp.examples import Examples
from fewshot_gp.methods.base import Method
from fewshot_gp.predictors.base import FeaturePredictor
from fewshot_gp.predictors.saved import SavedModel
from fewshot_gp.predictors.tuner import Tuner


class FrozenFeatureMethod(Method):
    """One epoch takes the steps of the `Tuner` that a subclass builds."""

    data_class = FeatureData
    trainer_defaults: ClassVar[dict[str, Any]] = {"max_epochs": 1, "log_every_n_steps": 1}
    resumable = False  # The features are cached, and tuning again is quick.

    def __init__(self) -> None:
        super().__init__()
        self.automatic_optimization = False

    @abstractmethod
    def build_tuner(self, train: Examples) -> Tuner: ...

    @property
    def data(self) -> FeatureData:
        return self.trainer.datamodule  # type: ignore[attr-defined]

    def setup(self, stage: str) -> None:
        if stage == "fit":
            dtype = torch.float64 if self.trainer.precision == "64-true" else torch.float32
            train = self.data.train.to(self.trainer.strategy.root_device)
            self.tuner = self.build_tuner(train._replace(features=train.features.to(dtype)))
            self.data.tuning_steps = self.tuner.steps

    def configure_optimizers(self) -> Optimizer:
        return self.tuner.make_optimizer()

    def training_step(self, batch: Tensor, batch_index: int) -> None:
        for name, value in self.tuner.step(cast(Optimizer, self.optimizers())).items():
            self.log(f"train/{name}", value, prog_bar=True)
        if self.tuner.converged:
            self.trainer.should_stop = True

    def calibrated_model(self) -> SavedModel:
        data = self.data
        predictor = self.tuner.predictor()
        return SavedModel(self.name, predictor, data.classes, data.encoders, data.prior_encoder, data.text_embeddings)

    def adopt(self, model: SavedModel) -> None:
        self.predictor = cast(FeaturePredictor, model.predictor)

    def test_step(self, batch: FeatureBatch, batch_index: int) -> dict[str, Outcome]:
        with torch.autocast(self.device.type, enabled=False):
            prediction = self.predictor.predict(batch.features, batch.items)
        return {"outcome": Outcome(prediction, batch.labels, batch.features.prior)}
