"""Tip-Adapter-F: Zhang et al., "Tip-Adapter: Training-free Adaption of CLIP for Few-shot Classification" (2022)."""

from dataclasses import dataclass, replace

from torch.optim import AdamW

from fewshot_gp.models.baselines.frozen.base import Problem
from fewshot_gp.models.baselines.frozen.tip_adapter import ALPHAS, BETAS, Cache, TipAdapter, usual_epochs
from fewshot_gp.records import Examples

# α and β in training. The paper sets them for each data set.
_STARTS = ((1.0, 1.0), (3.0, 1.0), (1.0, 5.5), (10.0, 5.5), (10.0, 1.0), (50.0, 1.0))


@dataclass
class TipAdapterF(TipAdapter):
    """Tip-Adapter, with its keys trained.

    Args:
        alphas: The cache's weights to choose from, after training.
        betas: Its inverse temperatures to choose from.
        lrs: AdamW's learning rates to choose from.
        epochs: Of batches of 256 images. By default 20, or as many more as make 100 steps.
    """

    name = "tip_adapter_f"

    alphas: tuple[float, ...] = ALPHAS
    betas: tuple[float, ...] = BETAS
    lrs: tuple[float, ...] = (1e-3, 1e-2)
    epochs: int | None = None

    def settings(self) -> list[tuple[float, float, float]]:
        return [(lr, alpha, beta) for lr in self.lrs for alpha, beta in _STARTS]

    def start(self, problem: Problem, setting: tuple[float, float, float]) -> Cache:
        return replace(super().start(problem, None), alpha=setting[1], beta=setting[2])

    def count_epochs(self, train: Examples) -> int:
        return self.epochs or usual_epochs(train)

    def optimizer(self, model: Cache, setting: tuple[float, float, float]) -> AdamW:
        return AdamW([model.keys.requires_grad_()], setting[0], eps=1e-4)

    def variants(self, model: Cache) -> list[Cache]:
        return [model, *super().variants(model)]
