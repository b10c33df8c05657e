"""Zero-shot CLIP: Radford et al., "Learning Transferable Visual Models From Natural Language Supervision" (2021)."""

from dataclasses import dataclass

from torch import Tensor

from fewshot_gp.models.baselines.frozen.base import FrozenBaseline, Problem, zero_shot_logits
from fewshot_gp.models.baselines.frozen.scores import ScorePredictor
from fewshot_gp.records import Features


@dataclass
class ZeroShotPredictor(ScorePredictor):
    kind = "zero_shot"

    def scores(self, features: Features) -> Tensor:
        return zero_shot_logits(features)


@dataclass
class ZeroShot(FrozenBaseline[ZeroShotPredictor]):
    """The cosines of an image and the classes' prompts. Labelled images only calibrate it."""

    name, needs, clip_alone = "zero_shot", "scores", True

    def start(self, problem: Problem, setting: None) -> ZeroShotPredictor:
        return ZeroShotPredictor()
