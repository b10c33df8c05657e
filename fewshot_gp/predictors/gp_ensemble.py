"""The fitted GP ensemble, by the default recipe."""

from typing import Any, Self

from torch import Tensor

from fewshot_gp.gp.ensemble.model import Geometry, Hyperparameters, kernel
from fewshot_gp.gp.exact import condition
from fewshot_gp.gp.examples import Examples, Features
from fewshot_gp.gp.kernels import spherical_rbf
from fewshot_gp.predictors.exact_gp import ExactGPPredictor


class GPEnsemblePredictor(ExactGPPredictor):
    """The model of `gp.ensemble.model`."""

    kind = "gp_ensemble"
    prior_variance = 1.0

    def __init__(self, train: Examples, hyper: Hyperparameters, link: dict[str, float]) -> None:
        self.train, self.hyper, self.link, self.offset = train, hyper, link, 1 / train.classes
        self.geometry = Geometry(train)
        residuals = self.geometry.targets - self.prior_mean(train.features, self.geometry.rows)
        self.posterior = condition(self.kernel(self.geometry.rows), residuals, hyper.noise)

    def embed(self, features: Features) -> list[Tensor]:
        return self.geometry.whiten(features)

    def kernel(self, first: list[Tensor], second: list[Tensor] | None = None) -> Tensor:
        return kernel(first, second or self.geometry.rows, self.hyper)

    def kernel_parts(self, embedded: list[Tensor]) -> list[Tensor]:
        pairs = zip(embedded, self.hyper.weights, strict=True)
        return [weight * spherical_rbf(z @ z.mT, self.hyper.sharpness) for z, weight in pairs]

    def prior_mean(self, features: Features, embedded: list[Tensor]) -> Tensor:
        return self.geometry.mean_terms(embedded, features.prior)(self.hyper)

    def export(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        settings, tensors = super().export()
        settings["hyperparameters"] = {name: value.tolist() for name, value in self.hyper._asdict().items()}
        return settings, tensors

    @classmethod
    def restore(cls, settings: dict[str, Any], tensors: dict[str, Tensor]) -> Self:
        like = tensors["features.0"]
        hyper = Hyperparameters(**{name: like.new_tensor(v) for name, v in settings["hyperparameters"].items()})
        return cls(cls.restore_rows(settings, tensors), hyper, settings["link"])
