"""The fitted GP ensemble."""

from typing import Any, Self

import torch
from torch import Tensor

from fewshot_gp.calibration.links import log_softmax_link, log_softplus_link
from fewshot_gp.errors import FewShotError
from fewshot_gp.gp.ensemble.model import Geometry, Hyperparameters
from fewshot_gp.gp.exact import condition
from fewshot_gp.gp.examples import Examples, Features
from fewshot_gp.predictors.base import FeaturePredictor, Prediction


class GPEnsemblePredictor(FeaturePredictor):
    """An exact GP conditioned on all training rows.

    Only the rows and the hyper-parameters are saved. The N × N factor is larger than both, and is computed again.

    Args:
        train: The training rows.
        hyper: The tuned hyper-parameters.
        link: The calibration: `power` and `width` of the softplus link, or the `temperature` of a softmax.
    """

    kind = "gp_ensemble"

    def __init__(self, train: Examples, hyper: Hyperparameters, link: dict[str, float]) -> None:
        self.train, self.hyper, self.link = train, hyper, link
        self.geometry = Geometry(train)
        own = self.geometry.among_training_rows()
        self.posterior = condition(own.kernel(hyper), self.geometry.targets - own.mean(hyper), hyper.noise)

    def predict(self, features: Features, item: Tensor | None = None) -> Prediction:
        if (features.prior is None) != (self.train.features.prior is None):
            raise FewShotError("Give prior scores for new rows if, and only if, the model was fitted with them.")
        similarities = self.geometry.to_training_rows(features.to(self.hyper.noise.dtype))
        cross = similarities.kernel(self.hyper)
        mean = similarities.mean(self.hyper) + self.posterior.mean(cross)
        link = log_softmax_link if "temperature" in self.link else log_softplus_link
        return Prediction(
            scores=mean,
            raw_probabilities=(mean + 1 / self.train.classes).clamp(0, 1),
            probabilities=link(mean.double(), **self.link).exp(),
            uncertainty=self.posterior.variance(cross, 1.0),
            item=torch.arange(len(mean), device=mean.device) if item is None else item,
        )

    def export(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        features = self.train.features
        tensors = {f"features.{i}": x for i, x in enumerate(features.encoded)} | {"labels": self.train.labels}
        if features.prior is not None:
            tensors["prior"] = features.prior
        hyper = {name: value.tolist() for name, value in self.hyper._asdict().items()}
        return {"classes": self.train.classes, "hyperparameters": hyper, "link": self.link}, tensors

    @classmethod
    def restore(cls, settings: dict[str, Any], tensors: dict[str, Tensor]) -> Self:
        like = tensors["features.0"]
        hyper = Hyperparameters(**{name: like.new_tensor(v) for name, v in settings["hyperparameters"].items()})
        encoded = tuple(tensors[f"features.{i}"] for i in range(len(hyper.weights)))
        train = Examples(Features(encoded, tensors.get("prior")), tensors["labels"], settings["classes"])
        return cls(train, hyper, settings["link"])
