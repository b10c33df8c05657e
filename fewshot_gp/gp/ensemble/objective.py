"""The held-out cross-entropy that tunes the ensemble and calibrates it, in one."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import softplus

from fewshot_gp.calibration.links import log_softplus_link
from fewshot_gp.gp.ensemble.folds import Fold
from fewshot_gp.gp.ensemble.model import Geometry, Hyperparameters
from fewshot_gp.gp.exact import add_noise, solve
from fewshot_gp.gp.examples import Examples

SCALARS = 6
# No useful setting lies this far out, and a line search that strays further could break the factorisation.
_LIMIT = 6.0


class Link(NamedTuple):
    """`p ∝ softplus(f / width) ^ power`."""

    power: Tensor
    width: Tensor


def decode(t: Tensor) -> tuple[Hyperparameters, Link]:
    """The settings at the point `t`, [6 + E]. The origin is a sound default, and the penalty pulls towards it."""
    t = t.clamp(-_LIMIT, _LIMIT)
    hyper = Hyperparameters(
        sharpness=6 * t[0].clamp_max(3).exp(),
        noise=0.1 * t[1].exp(),
        prototype_scale=0.5 + t[2],
        prior_scale=softplus(t[3], beta=20),  # A clamp would have no gradient at the origin.
        weights=torch.softmax(2 * t[SCALARS:], 0),
    )
    return hyper, Link(power=5 * t[4].exp(), width=0.05 * t[5].exp())


class HeldOutLoss:
    """One fold's weighted cross-entropy.

    Whitening and class means use the labels, so they are fitted again without the held-out rows.
    Their cosines do not depend on the hyper-parameters, and are computed once.
    """

    def __init__(self, train: Examples, fold: Fold) -> None:
        geometry = Geometry(train.select(~fold.held_out))
        held_out = train.select(fold.held_out)
        self.targets = geometry.targets
        self.kept = geometry.among_training_rows()
        self.held_out = geometry.to_training_rows(held_out.features)
        self.labels, self.weights = held_out.labels, fold.weights

    def __call__(self, hyper: Hyperparameters, link: Link) -> Tensor:
        weights = solve(add_noise(self.kept.kernel(hyper), hyper.noise), self.targets - self.kept.mean(hyper))
        scores = self.held_out.mean(hyper) + self.held_out.kernel(hyper) @ weights
        log_probabilities = log_softplus_link(scores, link.power, link.width)
        return -(self.weights * log_probabilities.gather(1, self.labels[:, None])[:, 0]).sum()
