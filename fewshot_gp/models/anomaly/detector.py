"""`Detector`, the base class of the methods that find defects from good images.

In shapes, B counts new images, N the images that have been learnt, and D features. The patches form a grid of h × w.
"""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor
from typing_extensions import override

from fewshot_gp.encoders.patches import Look, Tokens
from fewshot_gp.errors import FewShotError
from fewshot_gp.gp.kernels import unit
from fewshot_gp.models.anomaly.groups import find_groups
from fewshot_gp.models.anomaly.p_values import Alarm, GoodScores
from fewshot_gp.models.predictor import Predictor

FALSE_ALARM_RATE = 0.05
_LEAST_RATE = 0.001
_RESOLUTIONS = (28, 2048)


class Scored(NamedTuple):
    """What a detector makes of B images.

    Attributes:
        scores: How strange each image is, [B].
        patch_scores: How strange each of its patches is, [B, h, w].
    """

    scores: Tensor
    patch_scores: Tensor


def require_rate(false_alarm_rate: float) -> None:
    """Refuse a `false_alarm_rate` that no threshold can be set for."""
    if not _LEAST_RATE <= false_alarm_rate <= 0.5:
        raise FewShotError(f"false_alarm_rate must be from {_LEAST_RATE} to 0.5, but it is {false_alarm_rate}.")


def nothing() -> Tensor:
    """Return an empty tensor, to which any rows can be `joined`."""
    return torch.zeros(0)


def joined(old: Tensor, new: Tensor) -> Tensor:
    """Return the rows `old` followed by the rows `new`, on the device of `new`."""
    return torch.cat([old.to(new), new])


@dataclass(eq=False, repr=False)
class Detector(Predictor):
    """Scores images by how unlike the good ones they are. Learning returns a new detector, and leaves this one alone.

    To fit one, call `with_good` for each batch of images, and then `calibrated`.

    Attributes:
        resolution: The side of a square with as many pixels as an image is resized to. None is twice the encoder's.
        false_alarm_rate: The share of good images that may be flagged.
        seed: Decides any random choice of patches.
        aspect: The width of the resized images divided by their height.
        descriptors: Each good image's mean patch, by which near copies are found, [N, D].
        groups: The number of each good image's group, which includes its near copies, [N].
        held_out_scores: Each good image's score without its group, [N].
        view_scores: The scores of altered copies of one good image, as `GoodScores.of_views` describes them.
        turns: The angles in degrees by which each good image is also turned, and learnt again.
    """

    resolution: int | None = None
    false_alarm_rate: float = FALSE_ALARM_RATE
    seed: int = 0
    aspect: float = 1.0
    descriptors: Tensor = field(default_factory=nothing)
    groups: Tensor = field(default_factory=nothing)
    held_out_scores: Tensor = field(default_factory=nothing)
    view_scores: Tensor = field(default_factory=nothing)
    turns: tuple[float, ...] = ()

    method: ClassVar[str]

    def __post_init__(self) -> None:
        require_rate(self.false_alarm_rate)
        least, most = _RESOLUTIONS
        if self.resolution is not None and not least <= self.resolution <= most:
            raise FewShotError(f"resolution must be from {least} to {most} pixels, but it is {self.resolution}.")

    @abstractmethod
    def looks(self, usual_side: int) -> list[Look]:
        """Return the passes to make over each image, with an encoder whose inputs usually have that side."""

    @abstractmethod
    def score(self, tokens: Sequence[Tokens]) -> Scored:
        """Score B images, given their `tokens` from each look."""

    @abstractmethod
    def with_good(self, tokens: Sequence[Tokens], groups: Sequence[str | None]) -> Self:
        """Return the detector with B more good images.

        Args:
            tokens: Their tokens from each look. Each image is followed by its turned copies, if there are `turns`.
            groups: The name of the group, or None, of each of the N + B good images.
        """

    @abstractmethod
    def calibrated(self, views: Sequence[Tokens] | None) -> Self:
        """Return the detector with `held_out_scores` and `view_scores` that are up to date.

        Args:
            views: The tokens of the copies that give the `view_scores`, or None to keep those that it has.
        """

    def good_scores(self) -> GoodScores:
        """Return the scores that p-values are computed from."""
        return self._good_scores_of(slice(None))

    def alarm(self, false_alarm_rate: float | None = None) -> Alarm:
        """Return the rule that flags images, at the detector's own `false_alarm_rate` unless another is given."""
        rate = self.false_alarm_rate if false_alarm_rate is None else false_alarm_rate
        require_rate(rate)
        return Alarm.of(self.good_scores(), rate)

    @override
    def export(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        settings = {}
        tensors = {}
        for name in (x.name for x in fields(self)):
            value = getattr(self, name)
            if isinstance(value, Tensor):
                tensors[name] = value
            elif isinstance(value, list):
                tensors |= {f"{name}.{number}": tensor for number, tensor in enumerate(value)}
            else:
                settings[name] = value
        return settings, tensors

    @classmethod
    @override
    def restore(cls, settings: dict[str, Any], tensors: dict[str, Tensor]) -> Self:
        values: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value for name, value in settings.items()
        }
        for key in sorted(tensors):
            name, is_listed, _ = key.partition(".")
            values[name] = [*values.get(name, ()), tensors[key]] if is_listed else tensors[key]
        return cls(**values)

    def _scale(self, usual_side: int) -> float:
        return 2.0 if self.resolution is None else self.resolution / usual_side

    def _good_scores_of(self, images: slice) -> GoodScores:
        groups = self.groups[images]
        can_hold_out = len(self.groups.unique()) > 1
        kept = slice(None if can_hold_out else 0)
        return GoodScores(self.held_out_scores[images][kept], groups[kept], self.view_scores)

    def _with_groups(self, patches: Tensor, names: Sequence[str | None]) -> Self:
        """Return the detector with the descriptors of B more images' `patches` [B, h, w, D], and with new groups."""
        descriptors = joined(self.descriptors, unit(patches.mean((1, 2))))
        return replace(self, descriptors=descriptors, groups=find_groups(descriptors, names))
