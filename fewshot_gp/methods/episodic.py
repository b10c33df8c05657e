"""The base class of methods that learn from episodes."""

from abc import abstractmethod
from typing import Any, ClassVar, Generic, TypeVar, cast

import torch
from torch import Tensor
from torch.optim import Adam, Optimizer

from fewshot_gp.calibration.fitting import fit_temperature
from fewshot_gp.data.episodic_data import EpisodicData, EvaluationBatch, TrainingBatch
from fewshot_gp.errors import FewShotError, require_positive
from fewshot_gp.evaluation.callbacks import Outcome
from fewshot_gp.evaluation.metrics import Accuracy
from fewshot_gp.images import ImageFormat
from fewshot_gp.methods.base import Method
from fewshot_gp.predictors.episodic import Calibration, EpisodicPredictor, Tasks
from fewshot_gp.predictors.saved import SavedModel

P = TypeVar("P", bound=EpisodicPredictor)


class EpisodicMethod(Method, Generic[P]):
    """Trains a predictor on a subclass's `loss`. Validation episodes pick the checkpoint, then calibrate it.

    A subclass's `__init__` takes `backbone` and `image_format`, which the run supplies, and then its own keys.
    """

    data_class = EpisodicData
    monitor = "val/accuracy"
    trainer_defaults: ClassVar[dict[str, Any]] = {"max_epochs": 600, "log_every_n_steps": 10}

    def __init__(self, predictor: P, lr: float) -> None:
        super().__init__()
        require_positive("model", lr=lr)
        self.predictor, self.lr = predictor, lr
        self.val_accuracy = Accuracy()
        self.register_buffer("finite", torch.tensor(True), persistent=False)
        self.finite: Tensor

    @abstractmethod
    def loss(self, tasks: Tasks, query_labels: Tensor) -> Tensor:
        """The mean loss of B embedded episodes, whose query labels are [B, M]."""

    @property
    def data(self) -> EpisodicData:
        return self.trainer.datamodule  # type: ignore[attr-defined]

    def configure_optimizers(self) -> Optimizer:
        return Adam(self.predictor.parameters(), lr=self.lr)

    def training_step(self, batch: TrainingBatch, batch_index: int) -> Tensor:
        # One episode a pass, so that batch norm sees the same images however episodes are grouped into steps.
        features = torch.stack([self.predictor.embed(self.data.training_pixels(*e)) for e in zip(*batch, strict=True)])
        with torch.autocast(self.device.type, enabled=False):
            loss = self.loss(*self.data.shape.split(features.unflatten(1, (self.data.shape.ways, -1))))
        self.finite &= loss.detach().isfinite()  # Read before a checkpoint: reading it here would stall a GPU.
        self.log("train/loss", loss, prog_bar=True)
        return loss

    def on_validation_start(self) -> None:
        self._require_finite()
        self._features = self._embed("val")

    def validation_step(self, batch: EvaluationBatch, batch_index: int) -> None:
        scores, labels = self._scores(self._features, batch)
        self.val_accuracy.update(scores, labels)
        self.log("val/accuracy", self.val_accuracy, prog_bar=True)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._require_finite()
        super().on_save_checkpoint(checkpoint)

    @torch.no_grad()
    def calibrated_model(self) -> SavedModel:
        self.to(self.trainer.strategy.root_device).eval()
        features = self._embed("val")
        scores, labels = zip(*(self._scores(features, batch) for batch in self.data.val_dataloader()), strict=True)
        temperature = fit_temperature(torch.cat(scores), torch.cat(labels))
        self.predictor.calibration = Calibration(temperature, self.data.shape.ways, self.data.shape.shots)
        return SavedModel(self.name, self.predictor)

    def adopt(self, model: SavedModel) -> None:
        self.predictor = cast(P, model.predictor)

    def on_test_start(self) -> None:
        self._features = self._embed("test")

    def test_step(self, batch: EvaluationBatch, batch_index: int) -> dict[str, Outcome]:
        tasks, labels = self.data.shape.split(self._features[batch.rows])
        return {"outcome": Outcome(self.predictor.predict(tasks, batch.episodes), labels.flatten(), episodic=True)}

    @torch.no_grad()
    def _embed(self, stage: str) -> Tensor:
        """The features of a split's rows, [N, D]. Rows that no episode uses stay zero."""
        image_format: ImageFormat = self.predictor.image_format
        table = torch.empty(0)
        for rows, images in self.data.evaluation_images(stage):
            with self.trainer.precision_plugin.forward_context():
                features = self.predictor.embed(image_format.centre_crop(images.to(self.device)))
            if not len(table):
                table = features.new_zeros(len(self.data.stores[stage]), features.shape[1])
            table[rows] = features
        return table

    def _scores(self, features: Tensor, batch: EvaluationBatch) -> tuple[Tensor, Tensor]:
        """The queries' scores [B · M, C] and labels [B · M]."""
        tasks, labels = self.data.shape.split(features[batch.rows])
        with torch.autocast(self.device.type, enabled=False):
            return self.predictor.scores(tasks).flatten(0, 1), labels.flatten()

    def _require_finite(self) -> None:
        if not (self.finite and all(parameter.isfinite().all() for parameter in self.parameters())):
            raise FewShotError(
                f"Training diverged: the loss or the weights were not finite by step {self.global_step}. "
                "Earlier checkpoints are kept. Try a lower --model.lr, or --trainer.precision 32."
            )
