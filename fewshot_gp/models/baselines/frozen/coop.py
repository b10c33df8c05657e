"""CoOp: Zhou, Yang, Loy and Liu, "Learning to Prompt for Vision-Language Models" (2022)."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.optim import SGD
from torch.utils.checkpoint import checkpoint

from fewshot_gp.errors import FewShotError
from fewshot_gp.gp.kernels import unit
from fewshot_gp.models.baselines.frozen.base import CLIP_SCALE, FrozenBaseline, Problem
from fewshot_gp.models.baselines.frozen.scores import LinearPredictor
from fewshot_gp.models.baselines.frozen.soft_prompts import SoftPrompts
from fewshot_gp.records import Examples, Features

_CONTEXT = 16
_CLASSES_AT_ONCE = 100  # The activations of a thousand prompts fit on no GPU.


@dataclass
class Prompted:
    """100 times the cosines of the images and the prompts `v_1 … v_M CLASS.`, with `context` [M, width]."""

    tower: SoftPrompts
    endings: list[str]
    context: Tensor

    def weight(self) -> Tensor:
        """[D, C]."""
        parts = [self.endings[n : n + _CLASSES_AT_ONCE] for n in range(0, len(self.endings), _CLASSES_AT_ONCE)]
        if len(parts) == 1:
            return CLIP_SCALE * unit(self.tower(self.context, self.endings)).mT
        texts = [checkpoint(self.tower, self.context, part, use_reentrant=False) for part in parts]
        return CLIP_SCALE * unit(torch.cat(texts)).mT

    def scores(self, features: Features) -> Tensor:
        return unit(features.encoded[0]) @ self.weight().to(features.encoded[0])


@dataclass
class CoOp(FrozenBaseline[Prompted]):
    """Vectors that all classes share in place of a prompt's words, trained through the frozen text tower.

    Args:
        context: How many vectors: by default 16, or as many as the tower has room for.
        lrs: SGD's learning rates to choose from.
        epochs: Of batches of 32 images. By default 50 at 1 shot or 1,000 classes, 100 up to 4 shots, else 200.
    """

    name, needs, clip_alone, rows_a_step, warms_up = "coop", "text", True, 32, True

    context: int | None = None
    lrs: tuple[float, ...] = (2e-3, 2e-2)
    epochs: int | None = None

    def settings(self) -> Sequence[float]:
        return self.lrs

    def start(self, problem: Problem, setting: float) -> Prompted:
        assert problem.text is not None
        tower, endings = SoftPrompts(problem.text.encoder()), [f"{name}." for name in problem.text.classes]
        if (room := tower.room(endings)) < (self.context or 1):
            raise FewShotError(
                f"Beside the class names, the text tower has room for {room} vectors. Lower model.context, or "
                "shorten the names."
            )
        context = 0.02 * torch.randn(self.context or min(_CONTEXT, room), tower.width, generator=problem.random)
        return Prompted(tower, endings, context.to(problem.train.labels.device))

    def count_epochs(self, train: Examples) -> int:
        shots = len(train.labels) / train.classes
        return self.epochs or (50 if shots <= 1 or train.classes >= 1000 else 100 if shots <= 4 else 200)

    def optimizer(self, model: Prompted, setting: float) -> SGD:
        return SGD([model.context.requires_grad_()], setting, 0.9, weight_decay=5e-4)

    @torch.no_grad()
    def variants(self, model: Prompted) -> list[LinearPredictor]:
        weight = model.weight()
        return [LinearPredictor(weight, weight.new_zeros(weight.shape[1]))]
