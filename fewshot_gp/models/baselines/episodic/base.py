"""What a baseline that learns from episodes gives: its keys, its scores and its loss."""

from dataclasses import asdict, dataclass
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from fewshot_gp.encoders.backbones import InputFormat
from fewshot_gp.errors import require_positive_fields
from fewshot_gp.models.episodic import AVERAGE_STEPS, EpisodicPredictor
from fewshot_gp.records import Tasks


@dataclass
class Keys:
    """A baseline's `model.*` keys. The numbers that a subclass adds must be positive.

    Args:
        lr: Adam's learning rate: 1e-3; 1e-4 for pre-trained weights; 1e-5 for a frozen encoder's head.
        weight_decay: AdamW's, on matrices and filters.
        average_steps: The most steps that the tested weights are averaged over. 0 tests the last step's own.
    """

    lr: float | None = None
    weight_decay: float = 0.0
    average_steps: int = AVERAGE_STEPS

    def __post_init__(self) -> None:
        require_positive_fields(self, but=("weight_decay", "average_steps"))


K = TypeVar("K", bound=Keys)


class EpisodicBaseline(EpisodicPredictor, Generic[K]):
    """A predictor that knows how it is trained. Its `name` is also its `kind`, unless it has another.

    Attributes:
        capturable: Whether its training may be replayed as a CUDA graph: see `EpisodicMethod`.
    """

    name: ClassVar[str]
    keys_class: ClassVar[type[Keys]] = Keys
    capturable: ClassVar[bool] = False
    keys: K

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls) and "kind" not in vars(cls):
            cls.kind = cls.name
        super().__init_subclass__()

    def __init__(self, backbone: str, inputs: InputFormat, **keys: Any) -> None:
        super().__init__(backbone, inputs)
        self.keys = self.keys_class(**keys)  # type: ignore[assignment]
        self.build()

    def build(self) -> None:
        """Add what it learns beside the backbone."""

    def settings(self) -> dict[str, Any]:
        return asdict(self.keys)

    def loss(self, tasks: Tasks, query_labels: Tensor) -> Tensor:
        """Of one episode, so B = 1, whose query labels are [B, M]."""
        return cross_entropy(self.scores(tasks).flatten(0, 1), query_labels.flatten())

    def random(self) -> np.random.Generator:
        """In training, a stream of the step's own. Else always the same one, so that predictions repeat."""
        return np.random.default_rng(int(torch.randint(2**62, ())) if self.training else 0)


class MinibatchBaseline(EpisodicBaseline[K]):
    """Trains on plain minibatches, through a `classifier` of all the training classes, which is not saved."""

    def add_classifier(self, classes: int) -> None:
        self.classifier = nn.Linear(self.width, classes)

    def training_logits(self, features: Tensor) -> Tensor:
        """From [N, D] to [N, classes]."""
        return self.classifier(features)

    def export(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        settings, tensors = super().export()
        return settings, {key: x for key, x in tensors.items() if not key.startswith("classifier.")}
