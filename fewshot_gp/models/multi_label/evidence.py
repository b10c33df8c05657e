"""The three kinds of evidence for a label: the whole image, the label's name, and the best places in the image."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fewshot_gp.encoders.taps import GRID_PLACES
from fewshot_gp.gp.kernels import spherical_rbf, unit
from fewshot_gp.models.ensemble.whitening import fit_whitening
from fewshot_gp.models.multi_label.regression import Regression, groups_by_size

_NOISE = 0.1
_LOCAL_NOISE = 1.0
_BEST_PLACES = 2
_CLIP_SCALE = 100.0
_MIDDLE_LAYER_WEIGHT = 0.45  # That of one tap of middle layers, beside 1 for an encoder's output.


class Tagged(NamedTuple):
    """Training rows with several labels.

    Attributes:
        encoded: One matrix [N, D] for each encoder.
        views: For each encoder, the features of V views of each image, [N, V, D], where V may be 0.
        targets: 1, 0 or NaN for each row and label, [N, C].
        groups: The number of each row's group, from 0 without gaps, [N].
    """

    encoded: Sequence[Tensor]
    views: Sequence[Tensor]
    targets: Tensor
    groups: Tensor


class WholeImage:
    """A GP on the features of whole images, with one RBF kernel for each encoder.

    Args:
        train: The training rows.
        encoders: The positions of the encoders to use.
        middle_layers: The positions of those that are another's middle layers.
    """

    def __init__(self, train: Tagged, encoders: Sequence[int], middle_layers: Sequence[int]) -> None:
        self.encoders = encoders
        weights = [_MIDDLE_LAYER_WEIGHT if number in middle_layers else 1.0 for number in encoders]
        self.weights = [weight / sum(weights) for weight in weights]
        self.whitenings = []
        self.rows = []
        # The whitening sees no label: every row counts as a class of its own. So held-out rows leak nothing.
        alone = torch.arange(len(train.targets), device=train.targets.device)
        for number in encoders:
            views = unit(torch.cat([train.encoded[number][:, None], train.views[number]], 1))
            mean = views.mean(1)
            self.whitenings.append(fit_whitening(mean, alone, len(alone), (views - mean[:, None]).flatten(0, 1)))
            self.rows.append(self.whitenings[-1](mean))
        self._among = self._terms(self.rows).sum(0)
        self._groups = train.groups
        self.regression = Regression(self._among + _NOISE * torch.eye(len(alone)).to(self._among), train.targets)
        self.coefficients = self.regression.coefficients.float()
        self._precision = self.regression.precision.float()

    def kernels(self, encoded: Sequence[Tensor]) -> Tensor:
        """Return each encoder's term of the kernel between M new rows and the training rows, [E, M, N]."""
        pairs = zip(self.whitenings, self.encoders, strict=True)
        return self._terms([whiten(unit(encoded[number])) for whiten, number in pairs])

    def __call__(self, encoded: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Return the evidence [M, C] and the posterior variance [M] of rows with the features `encoded`."""
        kernel = self.kernels(encoded).sum(0)
        return kernel @ self.coefficients, 1 - (kernel @ self._precision * kernel).sum(1)

    def held_out(self) -> tuple[Tensor, Tensor]:
        """Return the evidence [N, C] and the variance [N] of each training row, from the other groups' rows."""
        variance = self._among.new_empty(len(self._among))
        for rows in groups_by_size(self._groups):
            among = self.regression.precision[rows[:, :, None], rows[:, None]]
            variance[rows] = among.inverse().diagonal(dim1=1, dim2=2).float() - _NOISE
        return self.regression.held_out(self._among, self._groups).float(), variance

    def _terms(self, whitened: Sequence[Tensor]) -> Tensor:
        parts = zip(self.weights, whitened, self.rows, strict=True)
        return torch.stack([weight * spherical_rbf(new @ rows.mT, 1.0) for weight, new, rows in parts])


class BestPlaces:
    """A linear GP on the images' mean patches, which is read at each place of an image. The best two places count.

    Args:
        grids: The features of the `grid` tap of the training rows, [N, places · D].
        targets: Their targets, [N, C].
    """

    def __init__(self, grids: Tensor, targets: Tensor) -> None:
        self._grids = grids
        means = grids.unflatten(1, (GRID_PLACES, -1)).mean(1)
        self._centre = means.mean(0)
        self._scale = (means - self._centre).norm(dim=1).mean().clamp_min(1e-6)
        self._rows = (means - self._centre) / self._scale
        noise = _LOCAL_NOISE * torch.eye(len(means)).to(means)
        self._regression = Regression(self._rows @ self._rows.mT + noise, targets)
        self._directions = self._rows.mT @ self._regression.coefficients.float()

    def __call__(self, grids: Tensor) -> Tensor:
        """Return the evidence [M, C] of rows with these `grids`."""
        return _of_the_best(self._places(grids) @ self._directions)

    def held_out(self, groups: Tensor) -> Tensor:
        """Return the evidence [N, C] of each training row from the rows of the other `groups` [N]."""
        places = self._places(self._grids)
        found = places @ self._directions
        for rows, labels, precision, errors in self._regression.blocks(groups):
            overlaps = places[rows].flatten(1, 2) @ (precision.float() @ self._rows).mT
            change = (overlaps @ errors.float()).view(rows.numel(), GRID_PLACES, -1)
            found.mT[rows.view(-1, 1), labels] -= change.mT
        return _of_the_best(found)

    def _places(self, grids: Tensor) -> Tensor:
        return (grids.unflatten(1, (GRID_PLACES, -1)) - self._centre) / self._scale


def of_names(cosines: Tensor) -> Tensor:
    """Return the evidence [M, C] in CLIP's `cosines` [M, C] with the labels' names.

    What an image shares with all names says little, so it is taken out. Dividing by C + 1 spares a single label.
    """
    return _CLIP_SCALE * (cosines - cosines.sum(1, keepdim=True) / (cosines.shape[1] + 1))


def _of_the_best(scores: Tensor) -> Tensor:
    return scores.topk(_BEST_PLACES, dim=1).values.mean(1)
