"""Groups of metrics, called boards, that turn a test's predictions into `metrics.json` and `curves.json`."""

import logging
import math
import warnings
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torchmetrics import Metric
from typing_extensions import override

from fewshot_gp._util import ranks
from fewshot_gp.calibration.decisions import HeldOut, Policy
from fewshot_gp.calibration.mislabelled import POWERS, label_support, likely_mislabelled
from fewshot_gp.evaluation.calibration_metrics import (
    ExpectedCalibrationError,
    MaximumCalibrationError,
    Reliability,
    ThresholdedAdaptiveCalibrationError,
)
from fewshot_gp.evaluation.decision_metrics import ConfidentMistakes, Confusion, Histogram, Share
from fewshot_gp.evaluation.metrics import Accuracy, BrierScore, Collecting, EpisodeSpread, NegativeLogLikelihood
from fewshot_gp.evaluation.ranking_metrics import RiskCoverage, Separation
from fewshot_gp.models.predictor import Predictor
from fewshot_gp.records import Prediction

log = logging.getLogger(__name__)

_CALIBRATION: dict[str, type[Metric]] = {
    "ece": ExpectedCalibrationError,
    "mce": MaximumCalibrationError,
    "tace": ThresholdedAdaptiveCalibrationError,
    "brier": BrierScore,
    "reliability": Reliability,
}
_MISTAKES = 100  # More are kept than are shown, since episodes repeat images.


class Outcome(NamedTuple):
    """A batch of predictions with their true labels.

    Attributes:
        prediction: The predictions for M images.
        labels: Their classes, [M]. An outlier's is negative, unless the model has its class.
        zero_shot: The zero-shot classifier's scores [M, C], if there is one.
        episodic: Whether `prediction.item` numbers episodes, and not images.
        stage: `test`, the name of a set of outliers, or `train` for training rows that were held out.
        held_out: The held-out statistics that set the thresholds for abstaining and for prediction sets. With None,
            the tested model's own are used.
        is_fold: Whether the predictions are those of a model that was fitted without these rows.
    """

    prediction: Prediction
    labels: Tensor
    zero_shot: Tensor | None = None
    episodic: bool = False
    stage: str = "test"
    held_out: HeldOut | None = None
    is_fold: bool = False

    def among(self, classes: Tensor) -> "Outcome":
        """Return the outcome as if only the sorted `classes` [K] existed. They must include every label."""
        scores, raw, probabilities = (part[:, classes] for part in self.prediction[:3])
        probabilities = probabilities.clamp_min(torch.finfo(probabilities.dtype).tiny)
        probabilities = probabilities / probabilities.sum(-1, keepdim=True)
        return self._replace(
            prediction=self.prediction._replace(scores=scores, raw_probabilities=raw, probabilities=probabilities),
            labels=torch.searchsorted(classes, self.labels),
            zero_shot=None if self.zero_shot is None else self.zero_shot[:, classes],
        )


class Measurements(NamedTuple):
    """What a test has measured.

    Attributes:
        figures: The scalar metrics, by name. A metric that received no predictions is left out.
        curves: The curves and tables, as lists.
    """

    figures: dict[str, float]
    curves: dict[str, list[Any]]


class Board(ABC):
    """A group of metrics that `Outcome`s are fed to. All of a run's processes must compute it together.

    Args:
        metrics: The metrics by name. For one that computes a dict, `{}` in the name stands for each of its keys.
        device: Where the outcomes lie.
        prefix: What goes before the name of each result.
    """

    def __init__(self, metrics: dict[str, Metric], device: torch.device, prefix: str = "") -> None:
        self.metrics: dict[str, Any] = {name: metric.to(device) for name, metric in metrics.items()}
        self.prefix = prefix
        for metric in self.metrics.values():
            metric.dist_sync_fn = ranks.gather

    @abstractmethod
    def record(self, outcome: Outcome) -> None:
        """Feed `outcome` to the metrics that it concerns."""

    def compute(self) -> Measurements:
        """Return the results over all that any process has recorded."""
        values: dict[str, Tensor] = {}
        with warnings.catch_warnings():  # Every process must compute every metric, even one that it gave no row.
            warnings.filterwarnings("ignore", "The ``compute`` method of metric")
            for name, metric in self.metrics.items():
                value = metric.compute()
                values |= {name.format(k): x for k, x in value.items()} if isinstance(value, dict) else {name: value}
        values = {self.prefix + name: value for name, value in values.items()}
        figures = {name: float(value) for name, value in values.items() if not value.ndim and not math.isnan(value)}
        return Measurements(figures, {name: value.tolist() for name, value in values.items() if value.ndim})


class CalibrationBoard(Board):
    """Measures accuracy, and how well probabilities match it. Names that end in `_raw` are from before calibration.

    Args:
        device: Where the outcomes lie.
    """

    def __init__(self, device: torch.device) -> None:
        metrics: dict[str, Metric] = {"accuracy": Accuracy(), "nll": NegativeLogLikelihood()}
        metrics |= {name + ending: metric() for ending in ("", "_raw") for name, metric in _CALIBRATION.items()}
        super().__init__(metrics, device)

    @override
    def record(self, outcome: Outcome) -> None:
        if outcome.stage == "test":
            self.update(outcome.prediction.probabilities, outcome.prediction.raw_probabilities, outcome.labels)

    def update(self, probabilities: Tensor, raw_probabilities: Tensor, labels: Tensor) -> None:
        """Record M rows: their `probabilities` and `raw_probabilities`, both [M, C], and their `labels` [M]."""
        for name in ("accuracy", "nll", *_CALIBRATION):
            self.metrics[name].update(probabilities, labels)
        for name in _CALIBRATION:
            self.metrics[f"{name}_raw"].update(raw_probabilities, labels)


class _Decisions:
    """Decides when a tested model abstains, and which classes are in its prediction sets.

    The thresholds come from the model's held-out predictions, unless an outcome has a `held_out` of its own.
    """

    def __init__(self, predictor: Predictor, policy: Policy) -> None:
        self._held_out = predictor.held_out
        self._policy = policy
        self.spread_names = ["confidence"] if self._held_out.variance is None else ["confidence", "uncertainty"]

    def spreads(self, outcome: Outcome) -> dict[str, Tensor]:
        """Return what histograms show: the confidence and, if there is one, the variance's rank. Each is [M]."""
        spreads = {"confidence": outcome.prediction.probabilities.amax(1)}
        reference = (outcome.held_out or self._held_out).variance
        if reference is not None and "uncertainty" in self.spread_names:
            spreads["uncertainty"] = reference.rank(outcome.prediction.uncertainty)
        return spreads

    def abstains(self, outcome: Outcome) -> Tensor:
        """Return whether the model abstains on each of M images, [M]."""
        found = outcome.prediction
        held_out = outcome.held_out or self._held_out
        return held_out.abstains(
            found.probabilities, found.uncertainty, self._policy.abstain_rate, self._policy.max_error
        )

    def sets(self, outcome: Outcome) -> Tensor:
        """Return whether each of C classes is in the prediction set of each of M images, [M, C]."""
        return (outcome.held_out or self._held_out).sets(outcome.prediction.probabilities, self._policy.coverage)


class DecisionBoard(Board):
    """Measures what a model decides on the test set: its prediction sets, its abstentions and its mistakes.

    Args:
        predictor: The tested model.
        policy: The settings for when it abstains, and for the coverage of its prediction sets.
        device: Where the outcomes lie.
    """

    def __init__(self, predictor: Predictor, policy: Policy, device: torch.device) -> None:
        predictor.held_out.warn_unless_it_supports(policy.coverage)
        predictor.held_out.warn_unless_it_can_keep(policy.max_error)
        self._decisions = _Decisions(predictor, policy)
        metrics: dict[str, Metric] = {
            "accuracy_{}": EpisodeSpread(),
            "zero_shot_accuracy": Accuracy(),
            "{}": RiskCoverage(),
            **{name: Share() for name in ("set_coverage", "set_size", "abstained", "accuracy_answered")},
            **{f"{name}_{kind}": Histogram() for name in self._decisions.spread_names for kind in ("right", "wrong")},
            "mistakes": ConfidentMistakes(_MISTAKES),
            "confusion": Confusion(),
        }
        super().__init__(metrics, device)

    @override
    def record(self, outcome: Outcome) -> None:
        if outcome.stage != "test":
            return
        metrics = self.metrics
        labels = outcome.labels
        probabilities = outcome.prediction.probabilities
        metrics["{}"].update(probabilities, labels)
        if outcome.episodic:
            metrics["accuracy_{}"].update(probabilities, labels, outcome.prediction.item)
        else:
            metrics["confusion"].update(probabilities, labels)
        if outcome.zero_shot is not None:
            metrics["zero_shot_accuracy"].update(outcome.zero_shot, labels)
        metrics["mistakes"].update(probabilities, labels, outcome.prediction.item)

        is_right = probabilities.argmax(1) == labels
        abstains = self._decisions.abstains(outcome)
        sets = self._decisions.sets(outcome)
        metrics["set_coverage"].update(sets.gather(1, labels[:, None])[:, 0])
        metrics["set_size"].update(sets.sum(1))
        metrics["abstained"].update(abstains)
        metrics["accuracy_answered"].update(is_right[~abstains])
        for name, values in self._decisions.spreads(outcome).items():
            metrics[f"{name}_right"].update(values[is_right])
            metrics[f"{name}_wrong"].update(values[~is_right])


class _DoubtedLabels(Collecting):
    """A metric that finds the held-out images which are likely mislabelled.

    `compute` returns [K, 3] for K such images: each one's index, its predicted class, and that class's probability.
    """

    def __init__(self) -> None:
        super().__init__(columns=4 + len(POWERS))

    def update(self, probabilities: Tensor, labels: Tensor, items: Tensor) -> None:
        confidence, guesses = probabilities.max(1)
        # The number of classes is sent along, since a process that got no rows computes the result too.
        classes = torch.full_like(items, probabilities.shape[1])
        self.collect(items, classes, guesses, confidence, *label_support(probabilities, labels).unbind(1))

    def compute(self) -> Tensor:
        table = torch.stack(self.columns(), 1)
        table = table[table[:, 0].argsort()]  # So the result does not depend on how rows were batched.
        items, classes, guesses, confidence = table[:, :4].unbind(1)
        findings = torch.stack([items, guesses, confidence], 1)
        if not len(findings):
            return findings
        return findings[likely_mislabelled(table[:, 4:], int(classes[0]))]


class LabelBoard(Board):
    """Finds the training images whose labels are likely wrong, by the models that were fitted without them.

    Args:
        device: Where the outcomes lie.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__({"suspects": _DoubtedLabels()}, device)

    @override
    def record(self, outcome: Outcome) -> None:
        if outcome.is_fold and outcome.stage in ("train", "test"):
            self.metrics["suspects"].update(outcome.prediction.probabilities, outcome.labels, outcome.prediction.item)


class OutlierBoard(Board):
    """Measures how one set of outliers stands out from the test set.

    Args:
        stage: The outlier set's name. Each result is named `<stage>/<metric>`.
        predictor: The tested model.
        policy: The settings for when it abstains.
        device: Where the outcomes lie.
    """

    def __init__(self, stage: str, predictor: Predictor, policy: Policy, device: torch.device) -> None:
        self.stage = stage
        self._decisions = _Decisions(predictor, policy)
        scores = ["variance", "confidence"] if predictor.has_variance else ["confidence"]
        metrics: dict[str, Metric] = {
            **{f"{{}}_{name}": Separation() for name in scores},
            **{name: Share() for name in ("abstained", "matched", "accuracy")},
            "ece": ExpectedCalibrationError(),
            **{name: Histogram() for name in self._decisions.spread_names},
        }
        super().__init__(metrics, device, prefix=f"{stage}/")

    @override
    def record(self, outcome: Outcome) -> None:
        if outcome.stage not in ("test", self.stage):
            return
        metrics = self.metrics
        labels = outcome.labels
        prediction = outcome.prediction
        are_outliers = outcome.stage == self.stage
        metrics["{}_confidence"].update(-prediction.probabilities.amax(1), are_outliers)
        if "{}_variance" in metrics:
            metrics["{}_variance"].update(prediction.uncertainty, are_outliers)
        if are_outliers:
            metrics["abstained"].update(self._decisions.abstains(outcome))
            is_known = labels >= 0
            metrics["matched"].update(is_known)
            metrics["accuracy"].update((prediction.probabilities.argmax(1) == labels)[is_known])
            if is_known.any():
                metrics["ece"].update(prediction.probabilities[is_known], labels[is_known])
            for name, values in self._decisions.spreads(outcome).items():
                metrics[name].update(values)
