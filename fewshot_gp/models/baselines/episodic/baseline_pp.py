"""Baseline++: Chen et al., "A Closer Look at Few-shot Classification" (2019)."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor, nn

from fewshot_gp.gp.kernels import unit
from fewshot_gp.models.baselines.episodic.base import MinibatchBaseline
from fewshot_gp.models.baselines.episodic.inner_loop import Adapting, InnerKeys, support_loss
from fewshot_gp.records import Tasks


@dataclass
class CosineKeys(InnerKeys):
    """A cosine classifier of the training classes, and then a new one for each support set.

    Args:
        scale: What the cosines are multiplied by.
        inner_lr: The size of the steps on the support set.
    """

    scale: float = 20.0
    inner_steps: int = 20
    inner_lr: float | None = 0.01


class BaselinePP(Adapting[CosineKeys], MinibatchBaseline[CosineKeys]):
    """Scores are `s · cos(g(x), w_c)`. Each `w_c` starts at its class's mean, and is fitted to the support set."""

    name, keys_class = "baseline_pp", CosineKeys

    def add_classifier(self, classes: int) -> None:
        self.classifier = nn.Linear(self.width, classes, bias=False)

    def training_logits(self, features: Tensor) -> Tensor:
        return self._logits(features, self.classifier.weight)

    def adapted(self, support: Tensor, labels: Tensor, ways: int) -> Callable[[Tensor], Tensor]:
        start = unit(Tasks(unit(support), labels, support, ways).class_means())
        (head,) = self.descend([start], lambda weights: support_loss(self._logits(support, weights[0]), labels))
        return lambda query: self._logits(query, head)

    def _logits(self, features: Tensor, head: Tensor) -> Tensor:
        return self.keys.scale * unit(features) @ unit(head).mT
