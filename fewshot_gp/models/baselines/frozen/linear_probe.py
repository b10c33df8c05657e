"""The linear probe, as in Radford et al., "Learning Transferable Visual Models From Natural Language Supervision"."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fewshot_gp.models.baselines.frozen.base import FrozenBaseline, Problem
from fewshot_gp.models.baselines.frozen.scores import LinearPredictor, joined
from fewshot_gp.records import Examples


def fit_probe(train: Examples, inverse_penalty: float) -> LinearPredictor:
    """Multinomial logistic regression with an L2 penalty, and the same weight on every class."""
    from sklearn.linear_model import LogisticRegression  # Takes a second, which other methods need not wait.

    rows = joined(train.features)
    probe = LogisticRegression(C=inverse_penalty, class_weight="balanced", max_iter=1000)
    with warnings.catch_warnings():  # Few rows a class look like regression to scikit-learn.
        warnings.filterwarnings("ignore", "The number of unique classes is greater than 50%")
        probe.fit(rows.cpu().numpy(), train.labels.cpu().numpy())
    weight, bias = probe.coef_, probe.intercept_
    if train.classes == 2:  # scikit-learn then gives the second class's logit alone.
        weight, bias = np.concatenate([0 * weight, weight]), np.concatenate([0 * bias, bias])
    return LinearPredictor(rows.new_tensor(weight.T), rows.new_tensor(bias))


@dataclass
class LinearProbe(FrozenBaseline[LinearPredictor]):
    """Logistic regression on the encoders' joined unit features.

    Args:
        inverse_penalties: The values of scikit-learn's C to choose from.
    """

    name = "linear_probe"

    inverse_penalties: tuple[float, ...] = (100.0, 10.0, 1000.0)

    def settings(self) -> Sequence[float]:
        return self.inverse_penalties

    def start(self, problem: Problem, setting: float) -> LinearPredictor:
        return fit_probe(problem.train, setting)
