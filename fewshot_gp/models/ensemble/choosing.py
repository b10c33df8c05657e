"""Choosing the views and the encoders that a model uses, by the cross-entropy of held-out training images."""

from collections.abc import Callable, Sequence
from functools import cache

from fewshot_gp.images.augmentations import AUGMENTATIONS
from fewshot_gp.models.ensemble.priors import is_one_shot, summarise
from fewshot_gp.models.ensemble.selection import Selection
from fewshot_gp.models.ensemble.tuner import EnsembleTuner
from fewshot_gp.records import Examples

# With fewer independent images than this, views that harm would too often look helpful by chance.
_FEWEST_IMAGES_FOR_TURNED_VIEWS = 8
# The upright view seldom does harm, so it goes only if that lowers the cross-entropy by this share.
_GAIN_TO_DO_WITHOUT_VIEWS = 0.05
# The share by which the cross-entropy may rise without the costly encoders.
_TOLERATED_RISE = 0.15
# A zero-shot classifier with more skill than this is always kept, which spares large benchmarks the comparison.
_CLEAR_SKILL = 0.5
# With fewer images of each class, or fewer in all, the comparison misses encoders that are worth ten points.
_FEWEST_SHOTS_TO_DROP_ENCODERS = 2.5
_FEWEST_IMAGES_TO_DROP_ENCODERS = 12


def choose_selection(train: Examples, middle_layers: Sequence[int] = (), optional: Sequence[int] = ()) -> Selection:
    """Choose the views that help, and leave out the optional encoders if the model does about as well without them.

    Every candidate is scored at the priors' means, without tuning. If no row can be held out, the model gets all
    encoders and the upright views.

    Args:
        train: The training rows.
        middle_layers: The positions of the encoders that are another encoder's middle layers.
        optional: The positions of the encoders that may be left out. They go together, with the zero-shot scores.
    """
    whole = Selection.usual(train)
    if is_one_shot(train):
        return whole

    @cache
    def loss(selection: Selection) -> float:
        return EnsembleTuner(train, middle_layers=middle_layers, selection=selection).untuned_loss()

    if train.views is not None:
        # The other encoders and the zero-shot scores would hide the harm that a view does.
        viewed = tuple(number for number, x in enumerate(train.views) if x.shape[1])
        views = _best_views(train, whole.views, lambda views: loss(Selection(viewed, views, uses_prior=False)))
        whole = whole._replace(views=views)

    needed = tuple(number for number in whole.encoders if number not in optional)
    if not needed or needed == whole.encoders or not _may_prune(train):
        return whole
    pruned = Selection(needed, whole.views, uses_prior=False)
    return pruned if loss(pruned) <= (1 + _TOLERATED_RISE) * loss(whole) else whole


def _best_views(train: Examples, upright: tuple[int, ...], loss: Callable[[tuple[int, ...]], float]) -> tuple[int, ...]:
    """Return the positions of all views, of the `upright` ones or of none, given the `loss` of each choice."""
    best = upright
    if train.independent_counts().sum() >= _FEWEST_IMAGES_FOR_TURNED_VIEWS:
        best = min(upright, tuple(range(len(AUGMENTATIONS))), key=loss)
    return () if loss(()) < (1 - _GAIN_TO_DO_WITHOUT_VIEWS) * loss(best) else best


def _may_prune(train: Examples) -> bool:
    summary = summarise(train)
    has_enough_shots = 1 / summary["few"] >= _FEWEST_SHOTS_TO_DROP_ENCODERS
    has_enough_images = int(train.independent_counts().sum()) >= _FEWEST_IMAGES_TO_DROP_ENCODERS
    return has_enough_shots and has_enough_images and summary["skill"] <= _CLEAR_SKILL
