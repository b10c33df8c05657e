"""The fitted GP ensemble, by the paper's recipe."""

from typing import Any, Self

from torch import Tensor

from fewshot_gp.gp.ensemble.paper import PaperPrior
from fewshot_gp.gp.evidence import lower_kernel
from fewshot_gp.gp.exact import condition
from fewshot_gp.gp.examples import Examples, Features
from fewshot_gp.predictors.exact_gp import ExactGPPredictor

_PREFIX = "gp."


class PaperPredictor(ExactGPPredictor):
    """`gp` is frozen from here on."""

    kind = "gp_ensemble_paper"
    offset = 0.0

    def __init__(self, train: Examples, gp: PaperPrior, link: dict[str, float]) -> None:
        self.train, self.gp, self.link = train, gp.requires_grad_(False), link
        self.prior_variance = len(train.features.encoded)
        self.rows = gp.scale(train.features)
        residuals = train.one_hot() - gp.mean(train.features, train.classes)
        self.posterior = condition(lower_kernel(self.rows, gp.base), residuals, gp.noise)

    def embed(self, features: Features) -> list[Tensor]:
        return self.gp.scale(features)

    def kernel(self, first: list[Tensor], second: list[Tensor] | None = None) -> Tensor:
        return self.gp.kernel(first, second or self.rows)

    def kernel_parts(self, embedded: list[Tensor]) -> list[Tensor]:
        return [self.gp.kernel([x], [x]) for x in embedded]

    def prior_mean(self, features: Features, embedded: list[Tensor]) -> Tensor:
        return self.gp.mean(features, self.train.classes)

    def export(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        settings, tensors = super().export()
        sizes = [len(length) for length in self.gp.lengths]
        settings["gp"] = {"mean": self.gp.mean_kind, "kernel": self.gp.kernel_kind, "sizes": sizes}
        return settings, tensors | self.gp.state_dict(prefix=_PREFIX)

    @classmethod
    def restore(cls, settings: dict[str, Any], tensors: dict[str, Tensor]) -> Self:
        gp = PaperPrior(**settings["gp"])
        own = {key.removeprefix(_PREFIX): x for key, x in tensors.items() if key.startswith(_PREFIX)}
        gp.load_state_dict(own, assign=True)
        return cls(cls.restore_rows(settings, tensors), gp, settings["link"])
