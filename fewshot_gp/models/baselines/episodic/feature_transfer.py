"""Feature Transfer: the Baseline of Chen et al., "A Closer Look at Few-shot Classification" (2019)."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from fewshot_gp.models.baselines.episodic.base import MinibatchBaseline
from fewshot_gp.models.baselines.episodic.inner_loop import Adapting, InnerKeys, support_loss, with_one


@dataclass
class TransferKeys(InnerKeys):
    """A plain classifier of the training classes, and then a new head for each support set."""

    inner_steps: int = 100


class FeatureTransfer(Adapting[TransferKeys], MinibatchBaseline[TransferKeys]):
    """Scores are `W g(x) + b`, fitted to the support set from zero."""

    name, keys_class = "feature_transfer", TransferKeys

    def adapted(self, support: Tensor, labels: Tensor, ways: int) -> Callable[[Tensor], Tensor]:
        # Features share a large mean, which would make the steps swing.
        centre = support.mean(1, keepdim=True)
        rows = with_one(support - centre)
        start = rows.new_zeros(len(rows), rows.shape[-1], ways)
        (head,) = self.descend([start], lambda weights: support_loss(rows @ weights[0], labels))
        return lambda query: with_one(query - centre) @ head
