"""Predictors that take their classes from each episode's support set.

Shapes: B episodes, each with S support rows, M queries and C classes; D features.
"""

from abc import abstractmethod
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from fewshot_gp.calibration.links import log_softmax_link
from fewshot_gp.encoders.backbones import build_backbone
from fewshot_gp.images import ImageFormat
from fewshot_gp.predictors.base import Prediction, Predictor


class Tasks(NamedTuple):
    """A batch of embedded episodes.

    Attributes:
        support: [B, S, D].
        support_labels: [B, S].
        query: [B, M, D].
        ways: C.
    """

    support: Tensor
    support_labels: Tensor
    query: Tensor
    ways: int

    def support_targets(self) -> Tensor:
        """One-hot support labels, [B, C, S]."""
        return nn.functional.one_hot(self.support_labels, self.ways).mT.to(self.support.dtype)


@dataclass(frozen=True)
class Calibration:
    """`p = softmax(scores / temperature)`, fitted on validation episodes of this shape and valid for it alone."""

    temperature: float
    ways: int
    shots: int


class EpisodicPredictor(nn.Module, Predictor):
    """A trained backbone and a rule that classifies queries from a support set.

    A subclass takes `backbone` and `image_format`, then the keyword arguments that `settings` returns.
    """

    def __init__(self, backbone: str, image_format: ImageFormat) -> None:
        super().__init__()
        self.backbone_name, self.image_format = backbone, image_format
        self.backbone = build_backbone(backbone, image_format)
        self.calibration: Calibration | None = None

    def settings(self) -> dict[str, Any]:
        return {}

    @abstractmethod
    def scores(self, tasks: Tasks) -> Tensor:
        """The queries' scores, [B, M, C]."""

    def raw_outputs(self, tasks: Tasks) -> tuple[Tensor, Tensor, Tensor | None]:
        """Scores and uncalibrated probabilities, both [B, M, C], and variances [B, M] if the method has any."""
        scores = self.scores(tasks)
        return scores, scores.softmax(-1), None

    def embed(self, pixels: Tensor) -> Tensor:
        """Pixels in [0, 1], [N, channels, size, size], to features [N, D] in float32 or better."""
        dtype = next(self.backbone.parameters()).dtype
        return self.backbone(pixels.to(dtype)).to(torch.promote_types(dtype, torch.float32))

    def is_calibrated_for(self, tasks: Tasks) -> bool:
        if self.calibration is None or tasks.ways != self.calibration.ways:
            return False
        return bool((tasks.support_targets().sum(-1) == self.calibration.shots).all())

    def predict(self, tasks: Tasks, item: Tensor | None = None) -> Prediction:
        """Classify the B · M queries, episode by episode. `item` [B] numbers the episodes, from 0 by default.

        Unless `is_calibrated_for(tasks)`, the probabilities are the raw ones.
        """
        with torch.autocast(tasks.query.device.type, enabled=False):
            scores, raw, variance = self.raw_outputs(tasks)
        if self.calibration is not None and self.is_calibrated_for(tasks):
            probabilities = log_softmax_link(scores.double(), self.calibration.temperature).exp()
        else:
            probabilities = raw.double()
        uncertainty = 1 - probabilities.amax(-1) if variance is None else variance.double()
        episodes, queries, _ = scores.shape
        item = torch.arange(episodes, device=scores.device) if item is None else item
        parts = (part.flatten(0, 1) for part in (scores, raw, probabilities, uncertainty))
        return Prediction._make([*parts, item.repeat_interleave(queries)])

    def export(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        settings = {
            "backbone": self.backbone_name,
            "image_format": asdict(self.image_format),
            "calibration": None if self.calibration is None else asdict(self.calibration),
            "head": self.settings(),
        }
        return settings, self.state_dict()

    @classmethod
    def restore(cls, settings: dict[str, Any], tensors: dict[str, Tensor]) -> Self:
        predictor = cls(settings["backbone"], ImageFormat(**settings["image_format"]), **settings["head"])
        like = next(tensor for tensor in tensors.values() if tensor.is_floating_point())
        predictor.to(like.device, like.dtype).load_state_dict(tensors)
        predictor.calibration = None if settings["calibration"] is None else Calibration(**settings["calibration"])
        return predictor.eval()
