"""Turning test predictions into the figures of `metrics.json`."""

import logging
from typing import Any, NamedTuple

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from torch import Tensor

from fewshot_gp.evaluation.metrics import Accuracy, EpisodeSpread, ExpectedCalibrationError, NegativeLogLikelihood
from fewshot_gp.predictors.base import Prediction

log = logging.getLogger(__name__)


class Outcome(NamedTuple):
    """What a test step returns, under the key `outcome`.

    Attributes:
        prediction: M rows.
        labels: [M].
        zero_shot: The prior's own scores, [M, C], if there is one.
        episodic: Whether `prediction.item` numbers episodes.
    """

    prediction: Prediction
    labels: Tensor
    zero_shot: Tensor | None = None
    episodic: bool = False

    def among(self, classes: Tensor) -> "Outcome":
        """As if only the sorted `classes` [K] existed. They must include every label."""
        scores, raw, probabilities = (part[:, classes] for part in self.prediction[:3])
        probabilities = probabilities.clamp_min(torch.finfo(probabilities.dtype).tiny)
        probabilities = probabilities / probabilities.sum(-1, keepdim=True)
        prediction = self.prediction._replace(scores=scores, raw_probabilities=raw, probabilities=probabilities)
        zero_shot = None if self.zero_shot is None else self.zero_shot[:, classes]
        return Outcome(prediction, torch.searchsorted(classes, self.labels), zero_shot, self.episodic)


class Scoreboard(Callback):
    """Measures the test set, logs the figures under `test/`, and keeps them in `results`."""

    def __init__(self) -> None:
        self.results: dict[str, float] = {}

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        metrics = {
            "accuracy": Accuracy(),
            "spread": EpisodeSpread(),
            "ece": ExpectedCalibrationError(),
            "ece_raw": ExpectedCalibrationError(),
            "nll": NegativeLogLikelihood(),
            "zero_shot_accuracy": Accuracy(),
        }
        self.metrics: dict[str, Any] = {name: metric.to(pl_module.device) for name, metric in metrics.items()}

    def on_test_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        prediction, labels, zero_shot, episodic = outputs["outcome"]
        for name in ("accuracy", "ece", "nll"):
            self.metrics[name].update(prediction.probabilities, labels)
        self.metrics["ece_raw"].update(prediction.raw_probabilities, labels)
        if episodic:
            self.metrics["spread"].update(prediction.probabilities, labels, prediction.item)
        if zero_shot is not None:
            self.metrics["zero_shot_accuracy"].update(zero_shot, labels)

    def on_test_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        values: dict[str, Tensor] = {}
        for name, metric in self.metrics.items():
            if metric.update_called:
                value = metric.compute()
                values.update(value if isinstance(value, dict) else {name: value})
        self.results = {name: float(value) for name, value in values.items()}
        if self.results["accuracy"] < (prior := self.results.get("zero_shot_accuracy", 0)):
            log.warning(
                f"The model ended below its prior: {self.results['accuracy']:.2%}, where the zero-shot classifier "
                f"alone has {prior:.2%}. Check the training labels, or add images."
            )
        pl_module.log_dict({f"test/{name}": value for name, value in self.results.items()})
