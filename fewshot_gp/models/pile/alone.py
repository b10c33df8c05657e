"""Classifying each of a pile's rows from the labelled rows only, with a fit quick enough to redo as a person labels.

In shapes, M counts the pile's rows and C its classes.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from fewshot_gp.calibration.groups import with_near_copies
from fewshot_gp.models.ensemble.choosing import choose_selection
from fewshot_gp.models.ensemble.named import NamedClassesPredictor, zero_shot_scale
from fewshot_gp.models.ensemble.predictor import GPEnsemblePredictor
from fewshot_gp.models.ensemble.tuner import EnsembleTuner
from fewshot_gp.models.pile.together import UNLABELLED
from fewshot_gp.records import Examples, Features

_MOST_STEPS = 12
_STEPS_TIMES_ROWS = 1200
# Encoding the views of more labelled images would keep the person who labels waiting.
_MOST_ROWS_WITH_VIEWS = 300

Views = Callable[[list[int]], tuple[Tensor, ...] | None]
"""A function from the numbers of some rows to the features of their images' views, as `Examples.views` holds them."""


class Roles(NamedTuple):
    """What kinds of encoders a pile's features come from.

    Attributes:
        middle_layers: The positions of the encoders that are another encoder's middle layers.
        text_encoders: The positions of the encoders that read text, and of their middle layers.
    """

    middle_layers: Sequence[int] = ()
    text_encoders: Sequence[int] = ()


NO_ROLES = Roles()
"""The roles of encoders of which nothing is known."""


def labelled(features: Features, labels: Tensor, classes: int, views: Views | None = None) -> Examples:
    """Return a pile's labelled rows as float32 examples.

    They are sorted by class, so that no result depends on the order in which the labels came.

    Args:
        features: The pile's M rows.
        labels: Each row's class number, or `UNLABELLED`, [M].
        classes: The number of classes.
        views: Gives the features of the labelled rows' views, if they can be had.
    """
    rows = (labels != UNLABELLED).nonzero()[:, 0]
    rows = rows[labels[rows].argsort(stable=True)]
    found = views(rows.tolist()) if views is not None and len(rows) else None
    return Examples(features.select(rows), labels[rows], classes, views=found).to(labels.device, torch.float32)


@torch.inference_mode(False)
def judge_alone(
    features: Features, labels: Tensor, classes: int, roles: Roles = NO_ROLES, views: Views | None = None
) -> Tensor:
    """Fit a model on a pile's labelled rows, and classify each row of the pile with it.

    Args:
        features: The pile's M rows, with any zero-shot scores.
        labels: Each row's class number, or `UNLABELLED`, [M].
        classes: The number of classes, C, including those without a label.
        roles: Which encoders are middle layers, and which read text.
        views: Gives the features of the labelled rows' views, if they can be had.

    Returns:
        Probabilities, float32 [M, C].
    """
    usual = None if features.prior is None else zero_shot_scale(features.prior)
    fit = partial(_quickly, roles=roles)
    is_quick_enough = int((labels != UNLABELLED).sum()) <= _MOST_ROWS_WITH_VIEWS
    train = labelled(features, labels, classes, views if is_quick_enough else None)
    return NamedClassesPredictor.fit(train, fit, usual).probabilities(features).float()


def _quickly(train: Examples, roles: Roles) -> GPEnsemblePredictor:
    """Fit the GP ensemble's default recipe, with fewer tuning steps the more rows there are."""
    steps = max(2, min(_MOST_STEPS, _STEPS_TIMES_ROWS // len(train.labels)))
    train = with_near_copies(train)
    selection = choose_selection(train, roles.middle_layers)
    tuner = EnsembleTuner(
        train, steps, middle_layers=roles.middle_layers, selection=selection, text_encoders=roles.text_encoders
    )
    tuner.take_steps()
    return tuner.calibrated()
