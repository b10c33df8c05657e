import math

import pytest
import torch

from fewshot_gp.errors import FewShotError
from fewshot_gp.evaluation.metrics import Accuracy, EpisodeSpread, ExpectedCalibrationError, NegativeLogLikelihood

ROW_METRICS = [Accuracy, ExpectedCalibrationError, NegativeLogLikelihood]


def measure(metric, probabilities, labels):
    metric.update(torch.tensor(probabilities, dtype=torch.float64), torch.tensor(labels))
    return float(metric.compute())


def test_accuracy_counts_rows_and_not_classes():
    assert measure(Accuracy(), [[1, 0]] * 4, [0, 0, 0, 1]) == 0.75


def test_nll():
    assert measure(NegativeLogLikelihood(), [[0.5, 0.5], [0.75, 0.25]], [0, 1]) == pytest.approx(1.5 * math.log(2))


def test_ece_weights_bins_by_their_rows():
    # One bin has confidence 0.9 and accuracy 2/3; the other has 0.6 and 1.
    found = measure(ExpectedCalibrationError(), [[0.9, 0.1]] * 3 + [[0.4, 0.6]], [0, 0, 1, 1])
    assert found == pytest.approx(0.75 * (0.9 - 2 / 3) + 0.25 * 0.4)


@pytest.mark.parametrize("certain", [1.0, 1 + 1e-7])
def test_full_confidence_belongs_to_the_last_bin(certain):
    assert measure(ExpectedCalibrationError(10), [[0.95, 0.05], [certain, 0]], [0, 1]) == pytest.approx(0.475)


@pytest.mark.parametrize("metric", ROW_METRICS)
def test_nan_is_refused(metric):
    with pytest.raises(FewShotError, match="not finite"):
        measure(metric(), [[math.nan, 0.5]], [0])


@pytest.mark.parametrize("metric", ROW_METRICS)
def test_batching_changes_nothing(metric):
    probabilities, labels = torch.randn(101, 4).softmax(-1), torch.randint(4, (101,))
    pieces = metric()
    for batch in zip(probabilities.split(17), labels.split(17), strict=True):
        pieces.update(*batch)
    assert float(pieces.compute()) == pytest.approx(measure(metric(), probabilities.tolist(), labels.tolist()))


def test_spread_over_episodes():
    metric = EpisodeSpread()
    for episode, labels in [(4, [1, 1]), (0, [0, 0]), (1, [0, 0]), (2, [0, 1]), (3, [1, 1])]:
        metric.update(torch.tensor([[1.0, 0]] * 2), torch.tensor(labels), torch.tensor([episode] * 2))
    spread = metric.compute()  # The accuracies are 1, 1, 0.5, 0, 0.
    assert float(spread["accuracy_ci95"]) == pytest.approx(1.96 * 0.5 / math.sqrt(5))
    assert float(spread["accuracy_batch_std"]) == pytest.approx(math.sqrt(0.2))


def test_one_episode_has_no_spread():
    metric = EpisodeSpread()
    metric.update(torch.eye(2), torch.arange(2), torch.zeros(2).long())
    assert metric.compute() == {}
