"""`MultiLabelPredictor`, the fitted model that gives an image several labels."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from typing_extensions import override

from fewshot_gp.calibration.decisions import HeldOut, Sample
from fewshot_gp.models.multi_label import calibration
from fewshot_gp.models.multi_label.evidence import BestPlaces, Tagged, WholeImage, of_names
from fewshot_gp.models.predictor import Predictor
from fewshot_gp.records import Features

_DOUBT = 2.0  # A label is doubtful if its odds are within this factor of its threshold's.
_UNFAMILIAR = 0.05


class Roles(NamedTuple):
    """What the encoders are for.

    Attributes:
        middle_layers: The positions of those that are another's middle layers.
        grid: The position of the `grid` tap, which gives the local evidence, or None.
    """

    middle_layers: Sequence[int] = ()
    grid: int | None = None


class Link(NamedTuple):
    """What turns evidence into answers: `logit = evidence · factors + intercepts`.

    Attributes:
        factors: The weights of the whole image, the name and the best places, [3].
        intercepts: One for each label, [C].
        thresholds: The probability from which each label is given, [C].
        is_tested: Whether each label had enough images to hold one out, [C].
        held_out: The probabilities of the training rows, each from the other groups' rows, [N, C].
    """

    factors: Tensor
    intercepts: Tensor
    thresholds: Tensor
    is_tested: Tensor
    held_out: Tensor


class MultiLabelPredictor(Predictor):
    """Gives each label its own probability. `fit` makes one.

    Args:
        train: The training rows.
        roles: What the encoders are for.
    """

    kind = "gp_multi_label"
    has_variance = True
    link: Link

    def __init__(self, train: Tagged, roles: Roles) -> None:
        self.train = train
        self.roles = roles
        whole = [number for number in range(len(train.encoded)) if number != roles.grid]
        self.whole = WholeImage(train, whole, roles.middle_layers)
        self.places = None if roles.grid is None else BestPlaces(train.encoded[roles.grid], train.targets)

    @classmethod
    def fit(cls, train: Tagged, roles: Roles, cosines: Tensor | None = None) -> Self:
        """Fit the GPs, and calibrate them by leaving out one group at a time.

        Args:
            train: The training rows.
            roles: What the encoders are for.
            cosines: CLIP's cosines between the training rows and the labels' names, [N, C], or None.
        """
        model = cls(train, roles)
        whole, variance = model.whole.held_out()
        local = None if model.places is None else model.places.held_out(train.groups)
        evidence = _stacked(whole, cosines, local).double().cpu().numpy()
        targets = train.targets.double().cpu().numpy()
        independent = 1 / train.groups.bincount()[train.groups]
        weights = calibration.sampling_weights(targets) * independent.cpu().numpy()
        is_tested = calibration.testable(targets, train.groups.cpu().numpy())
        centre = evidence.mean(0)
        factors, intercepts = calibration.fit_logistic(evidence - centre, targets, weights, is_tested)
        intercepts -= centre @ factors
        probabilities = torch.tensor(evidence @ factors + intercepts).sigmoid().numpy()
        targets[:, ~is_tested] = float("nan")
        thresholds = calibration.fit_thresholds(probabilities, targets, weights)
        parts = factors, intercepts, thresholds, is_tested, probabilities
        model.link = Link(*(torch.tensor(part).to(whole) for part in parts))
        model.held_out = HeldOut(variance=Sample.of(variance, independent))
        return model

    def logits(self, features: Features) -> tuple[Tensor, Tensor]:
        """Return each label's log odds [M, C] and the posterior variance [M] of rows with these `features`."""
        whole, variance = self.whole(features.encoded)
        local = None
        if self.places is not None and self.roles.grid is not None:
            local = self.places(features.encoded[self.roles.grid])
        return (_stacked(whole, features.prior, local) * self.link.factors).sum(-1) + self.link.intercepts, variance

    def decide(self, logits: Tensor, variance: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return which labels are given [M, C], which are doubtful [M, C], and which rows need a look [M].

        Args:
            logits: Each label's log odds, [M, C].
            variance: The posterior variances, [M].
        """
        margins = logits - self.link.thresholds.logit()
        doubtful = margins.abs().exp() < _DOUBT
        return margins >= 0, doubtful, doubtful.any(1) | (variance > self.variance_limit)

    @functools.cached_property
    def variance_limit(self) -> float:
        """The variance above which an image is unfamiliar. With too few held-out images, none is."""
        limit = None if self.held_out.variance is None else self.held_out.variance.bound(_UNFAMILIAR, upper=True)
        return math.inf if limit is None else limit

    @override
    def export(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        tensors = {"targets": self.train.targets, "groups": self.train.groups} | self.link._asdict()
        for number, (encoded, views) in enumerate(zip(self.train.encoded, self.train.views, strict=True)):
            tensors |= {f"encoded.{number}": encoded, f"views.{number}": views}
        return self.roles._asdict() | {"encoders": len(self.train.encoded)}, tensors

    @classmethod
    @override
    def restore(cls, settings: dict[str, Any], tensors: dict[str, Tensor]) -> Self:
        encoded, views = ([tensors[f"{x}.{n}"] for n in range(settings["encoders"])] for x in ("encoded", "views"))
        train = Tagged(encoded, views, tensors["targets"], tensors["groups"])
        model = cls(train, Roles(settings["middle_layers"], settings["grid"]))
        model.link = Link(*(tensors[name] for name in Link._fields))
        return model


def _stacked(whole: Tensor, cosines: Tensor | None, local: Tensor | None) -> Tensor:
    """Return the three kinds of evidence [M, C, 3], with 0 for a kind that the model lacks."""
    nothing = torch.zeros_like(whole)
    return torch.stack(
        [whole, nothing if cosines is None else of_names(cosines), nothing if local is None else local], -1
    )
