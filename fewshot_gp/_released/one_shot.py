"""The rule for one example a class, which the default recipe's priors have replaced."""

from torch import Tensor

from fewshot_gp.models.ensemble.calibration import calibrate, without_labels
from fewshot_gp.models.ensemble.model import Hyperparameters
from fewshot_gp.models.ensemble.tuner import EnsembleTuner
from fewshot_gp.records import Examples


def one_shot_rule(train: Examples, start: Hyperparameters) -> tuple[Hyperparameters, dict[str, float]]:
    link, _ = calibrate(evidence := EnsembleTuner(train).evidence_at_the_point())
    return evidence.hyper, {key: link[key] for key in ("power", "width")}


def unseen_variances(train: Examples, hyper: Hyperparameters) -> Tensor | None:
    return without_labels(train, hyper, {}).variances


def confidence_gain(train: Examples) -> float:
    return 1 + 0.25 * float((train.counts() == 2).double().mean())
