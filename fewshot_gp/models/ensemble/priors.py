"""The default recipe's priors on its hyperparameters, and on how confident and how accurate a model is.

A few images cannot decide these alone. So each prior's mean is a linear function of a few summaries of the task, such
as its number of classes. `benchmarks/learn_priors.py` fits the coefficients to many small tasks from public data, and
writes them to `priors.json`.
"""

import json
import math
from collections.abc import Mapping, Sequence
from importlib.resources import files
from statistics import fmean

import torch
from torch import Tensor

from fewshot_gp.calibration.folds import can_hold_out
from fewshot_gp.gp.kernels import unit
from fewshot_gp.gp.linear_algebra import NO_SCATTER
from fewshot_gp.models.ensemble.model import normalised_prior, prior_norm
from fewshot_gp.models.ensemble.objective import Scalars
from fewshot_gp.models.ensemble.trust import Shaping, balancing_weights, best_inverse_temperature
from fewshot_gp.records import Examples

COEFFICIENTS: dict[str, dict[str, float]] = json.loads(files(__package__).joinpath("priors.json").read_bytes())

UNTUNED = (*Shaping._fields, "middle_layers")
"""The settings that are not tuned. The summaries predict the logarithm of each."""

# The priors' standard deviations: for each of the `Scalars`, each encoder's weight, and a base kernel's parameters.
_SPREADS = {"power": 1.0, "rarity_scale": 0.7}
_USUAL_SPREAD = 0.5
_WEIGHT_SPREAD = 0.3
# The priors were learnt on smaller tasks than this, and are not extrapolated far beyond them.
_MOST_CLASSES = 200
# Middle layers start with at most half of the weight. They see colour and texture, which may be mere noise, as on parts
# that differ only in shape.
_LARGEST_MIDDLE_LAYER_WEIGHT_RATIO = 1.0


def term(key: str, summary: Mapping[str, float]) -> float:
    """Return the value of one term of a prior's linear model.

    Args:
        key: The name of a summary, or several names joined by `*` for their product.
        summary: The task's summaries by name.
    """
    return math.prod(summary[name] for name in key.split("*"))


def linear(name: str, summary: Mapping[str, float]) -> float:
    """Evaluate one of the learnt linear models for a task.

    Args:
        name: The model's name in `priors.json`. One that is not there is 0.
        summary: The task's summaries by name.

    Returns:
        The sum of the model's coefficients times their terms.
    """
    return sum(coefficient * term(key, summary) for key, coefficient in COEFFICIENTS.get(name, {}).items())


def is_one_shot(train: Examples) -> bool:
    """Return whether fewer than two classes of `train` have a row that can be held out, so that nothing is tuned.

    Folds in which only one class is ever the answer would teach that it always is.
    """
    return len(train.labels[can_hold_out(train)].unique()) < 2


def summarise(train: Examples, middle_layers: Sequence[int] = ()) -> dict[str, float]:
    """Compute the summaries of a training set that the priors depend on.

    `C` is the number of classes, and `n` the harmonic mean of their numbers of independent rows. The zero-shot
    classifier has seen no training row, so all of them test it.

    | name | value |
    |---|---|
    | `one` | 1, for the constant term |
    | `few` | `1 / n` |
    | `classes` | `log(C / 8)`, with `C` capped at 200 |
    | `chance` | `1 / C` |
    | `uneven` | the standard deviation of the logarithms of the classes' sizes |
    | `variance` | `log(v / 0.4)`, for the largest total variance `v` of an encoder's unit rows, except middle layers |
    | `layers` | 1 with middle layers, and otherwise 0 |
    | `views` | 1 with views of the images. Without them it is 0, and so are the next two |
    | `wobble` | the logarithm of how far an image's views lie from it, relative to the images' variance |
    | `middle_wobble` | by how much that is larger in middle layers than in the other encoders |
    | `prior` | 1 with zero-shot scores. Without them it is 0, and so are the next two |
    | `trust` | `log(s / √C + 0.01)`, for the best inverse temperature `s` of the normalised zero-shot scores |
    | `skill` | 1 minus the ratio of the zero-shot classifier's smoothed error rate to that of random guessing |

    Args:
        train: The training rows.
        middle_layers: The positions of the encoders that are another encoder's middle layers.

    Returns:
        The summaries by name.
    """
    counts = train.independent_counts().double()
    classes = train.classes
    few = float(counts.reciprocal().mean())
    final_layers = (x for number, x in enumerate(train.features.encoded) if number not in middle_layers)
    variance = max((float(unit(x).var(0).sum()) for x in final_layers), default=0.4)
    summary = {
        "one": 1.0,
        "few": few,
        "classes": math.log(min(classes, _MOST_CLASSES) / 8),
        "chance": 1 / classes,
        "uneven": float(counts.log().std(correction=0)),
        "variance": math.log(min(max(variance, 0.1), 0.9) / 0.4),
        "layers": float(bool(middle_layers)),
    } | _view_summaries(train, middle_layers)
    prior = normalised_prior(train.features.prior, prior_norm(train.features.prior))
    if prior is None:
        return summary | dict.fromkeys(("prior", "trust", "skill"), 0.0)
    errors = float(balancing_weights(train) @ (prior.argmax(-1) != train.labels).double())
    error_rate = (errors + 1) / (classes / few + 2)
    return summary | {
        "prior": 1.0,
        "trust": math.log(best_inverse_temperature(prior, train) / classes**0.5 + 0.01),
        "skill": max(0, 1 - error_rate / (1 - 1 / classes)),
    }


def _view_summaries(train: Examples, middle_layers: Sequence[int]) -> dict[str, float]:
    """Return the summaries of the views. At one shot they are the only sign of how much a class varies."""
    wobbles = {}
    for number, (plain, views) in enumerate(zip(train.features.encoded, train.views or (), strict=False)):
        if views.shape[1]:
            rows = unit(plain)
            distance = (unit(views) - rows[:, None]).square().sum(-1).mean()
            ratio = distance / rows.var(0).sum().clamp_min(NO_SCATTER)
            wobbles[number] = math.log(2 * float(ratio.clamp(0.05, 3)))
    if not wobbles:
        return {"views": 0.0, "wobble": 0.0, "middle_wobble": 0.0}
    middle = [wobble for number, wobble in wobbles.items() if number in middle_layers]
    final = [wobble for number, wobble in wobbles.items() if number not in middle_layers] or middle
    return {"views": 1.0, "wobble": fmean(final), "middle_wobble": fmean(middle or final) - fmean(final)}


def untuned(logarithms: Tensor) -> tuple[Shaping, Tensor]:
    """Turn the logarithms of the settings in `UNTUNED` into those settings.

    Args:
        logarithms: One value for each name in `UNTUNED`.

    Returns:
        The weights of the terms that correct the zero-shot scores, and the ratio of the middle layers' weight to that
        of the other encoders.
    """
    *shaping, ratio = logarithms.exp()
    return Shaping(*shaping), ratio.clamp_max(_LARGEST_MIDDLE_LAYER_WEIGHT_RATIO)


def untuned_prior(summary: Mapping[str, float], like: Tensor) -> tuple[Shaping, Tensor]:
    """Predict the settings that are not tuned from a task's summaries, as `untuned` returns them.

    Args:
        summary: The task's summaries by name.
        like: A tensor whose type and device the results take.
    """
    return untuned(like.new_tensor([linear(name, summary) for name in UNTUNED]))


def point_prior(
    summary: Mapping[str, float], encoders: int, kernel_parameters: int, like: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the independent Gaussian priors on the entries of the vector that `objective.decode` reads.

    Args:
        summary: The task's summaries by name.
        encoders: The number of encoders.
        kernel_parameters: The number of the base kernel's own parameters.
        like: A tensor whose type and device the results take.

    Returns:
        The means and the standard deviations, each [7 + encoders + kernel_parameters].
    """
    means = like.new_tensor([linear(name, summary) for name in Scalars._fields])
    spreads = [_SPREADS.get(name, _USUAL_SPREAD) for name in Scalars._fields]
    spreads += [_WEIGHT_SPREAD] * encoders + [_USUAL_SPREAD] * kernel_parameters
    return torch.cat([means, like.new_zeros(encoders + kernel_parameters)]), like.new_tensor(spreads)
