"""The ensemble's kernel and prior mean, as functions of its hyper-parameters.

With whitened unit rows `z_e` of encoder `e`, and normalised zero-shot scores `P`:

    k(x, x') = Σ_e w_e exp(β (z_e · z'_e − 1))
    m_c(x)   = η Σ_e w_e z_e · unit(class c's mean of z_e) + γ P_c,   centred over classes

The targets are one-hot labels minus 1/C, with noise variance σ².
"""

from typing import NamedTuple

import torch
from torch import Tensor

from fewshot_gp.gp.examples import Examples, Features
from fewshot_gp.gp.kernels import spherical_rbf, unit
from fewshot_gp.gp.whitening import class_means, fit_whitening


class Hyperparameters(NamedTuple):
    """Scalars, but for `weights`.

    Attributes:
        sharpness: β.
        noise: σ².
        prototype_scale: η.
        prior_scale: γ.
        weights: `w`, [E], which sums to 1.
    """

    sharpness: Tensor
    noise: Tensor
    prototype_scale: Tensor
    prior_scale: Tensor
    weights: Tensor


class Similarities(NamedTuple):
    """All that the model needs to know of M rows. None of it depends on the hyper-parameters.

    Attributes:
        to_rows: Whitened cosines with the N training rows, [E, M, N].
        to_classes: Whitened cosines with the class means, centred over classes, [E, M, C].
        prior: `P`, [M, C], or None.
    """

    to_rows: Tensor
    to_classes: Tensor
    prior: Tensor | None

    def kernel(self, hyper: Hyperparameters) -> Tensor:
        """`k`, [M, N]."""
        return torch.tensordot(hyper.weights, spherical_rbf(self.to_rows, hyper.sharpness), dims=1)

    def mean(self, hyper: Hyperparameters) -> Tensor:
        """`m`, [M, C]."""
        mean = hyper.prototype_scale * torch.tensordot(hyper.weights, self.to_classes, dims=1)
        return mean if self.prior is None else mean + hyper.prior_scale * self.prior


class Geometry:
    """The whitening, class means and scale of the prior that one training set defines."""

    def __init__(self, train: Examples) -> None:
        encoded = [unit(x) for x in train.features.encoded]
        self.whitenings = [fit_whitening(x, train.labels, train.classes) for x in encoded]
        self.rows = [whiten(x) for whiten, x in zip(self.whitenings, encoded, strict=True)]
        self.prototypes = [unit(class_means(z, train.labels, train.classes)) for z in self.rows]
        self.targets = train.one_hot() - 1 / train.classes
        self._prior = train.features.prior

    def among_training_rows(self) -> Similarities:
        return self._similarities(self.rows, self._prior)

    def to_training_rows(self, features: Features) -> Similarities:
        whitened = [whiten(unit(x)) for whiten, x in zip(self.whitenings, features.encoded, strict=True)]
        return self._similarities(whitened, features.prior)

    def _similarities(self, whitened: list[Tensor], prior: Tensor | None) -> Similarities:
        to_rows = torch.stack([z @ rows.mT for z, rows in zip(whitened, self.rows, strict=True)])
        to_classes = torch.stack([z @ means.mT for z, means in zip(whitened, self.prototypes, strict=True)])
        if prior is not None and self._prior is not None:
            norm = _centred(self._prior).square().sum(-1).mean().sqrt()
            prior = _centred(prior) / norm if norm > 0 else torch.zeros_like(prior)
        return Similarities(to_rows, _centred(to_classes), prior)


def _centred(scores: Tensor) -> Tensor:
    return scores - scores.mean(-1, keepdim=True)
