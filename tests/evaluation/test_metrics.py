import math

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from fewshot_gp.errors import FewShotError
from fewshot_gp.evaluation.calibration_metrics import (
    ExpectedCalibrationError,
    MaximumCalibrationError,
    Reliability,
)
from fewshot_gp.evaluation.calibration_metrics import ThresholdedAdaptiveCalibrationError as TACE
from fewshot_gp.evaluation.decision_metrics import ConfidentMistakes, Histogram, Share
from fewshot_gp.evaluation.metrics import Accuracy, BrierScore, EpisodeSpread, NegativeLogLikelihood
from fewshot_gp.evaluation.ranking_metrics import RiskCoverage, Separation

ROW_METRICS = [
    Accuracy,
    NegativeLogLikelihood,
    BrierScore,
    Reliability,
    ExpectedCalibrationError,
    MaximumCalibrationError,
    TACE,
    RiskCoverage,
]


def double(values):
    return torch.as_tensor(values, dtype=torch.float64)


def measure(metric, probabilities, labels):
    metric.update(double(probabilities), torch.as_tensor(labels))
    value = metric.compute()
    return value if isinstance(value, dict) else value.tolist()


def test_accuracy_counts_rows_and_not_classes():
    assert measure(Accuracy(), [[1, 0]] * 4, [0, 0, 0, 1]) == 0.75


def test_nll():
    assert measure(NegativeLogLikelihood(), [[0.5, 0.5], [0.75, 0.25]], [0, 1]) == pytest.approx(1.5 * math.log(2))


def test_brier():
    # 0.09 + 0.04 + 0.01, and 1 + 1 for a certain mistake.
    assert measure(BrierScore(), [[0.7, 0.2, 0.1], [1, 0, 0]], [0, 2]) == pytest.approx(2.14 / 2)


def test_ece_weights_bins_by_their_rows_and_mce_takes_the_worst():
    # One bin has confidence 0.9 and accuracy 2/3; the other has 0.6 and 1.
    rows = [[0.9, 0.1]] * 3 + [[0.4, 0.6]], [0, 0, 1, 1]
    assert measure(ExpectedCalibrationError(), *rows) == pytest.approx(0.75 * (0.9 - 2 / 3) + 0.25 * 0.4)
    assert measure(MaximumCalibrationError(), *rows) == pytest.approx(0.4)
    assert_close(double(measure(Reliability(3), *rows)), double([[0, 1, 3], [0, 0.6, 0.9], [0, 1, 2 / 3]]))


@pytest.mark.parametrize("certain", [1.0, 1 + 1e-7])
def test_full_confidence_belongs_to_the_last_bin(certain):
    assert measure(ExpectedCalibrationError(10), [[0.95, 0.05], [certain, 0]], [0, 1]) == pytest.approx(0.475)


def test_tace():
    # Class 0 has the bins (0.2, 0.6) and (0.8, 0.995), in which it is the label half of the time, and always.
    # Class 1 loses 0.005 to the threshold. In (0.2, 0.4) it is the label half of the time, and in (0.8) never.
    rows = [[0.2, 0.8], [0.6, 0.4], [0.8, 0.2], [0.995, 0.005]], [0, 1, 0, 0]
    assert measure(TACE(bins=2), *rows) == pytest.approx((0.1 + 0.1025 + 0.2 + 0.8) / 4)


def test_tace_does_not_sort_equal_probabilities_by_their_labels():
    assert measure(TACE(bins=2), [[0.5, 0.5]] * 4, [0, 0, 1, 1]) == 0


@pytest.mark.parametrize(("rows", "classes"), [(5, 3), (200, 7), (300, 60)])
def test_tace_equals_a_plain_loop(rows, classes):
    probabilities, labels = (3 * torch.randn(rows, classes)).softmax(1).numpy(), np.arange(rows) % classes
    gaps = []
    for label, column in enumerate(probabilities.T):
        kept = [row for row in column.argsort() if column[row] > 0.01]
        parts = [part for part in np.array_split(kept, 15) if len(part)]
        gaps += [abs((labels[part] == label).mean() - column[part].mean()) for part in parts]
    assert measure(TACE(), probabilities, labels) == pytest.approx(np.mean(gaps), abs=1e-6)


def test_tace_of_nothing_above_the_threshold_is_zero():
    assert measure(TACE(), [[0.005] * 200], [0]) == 0


def test_risk_against_coverage():
    # From the most confident: right, a tie of right and wrong, then wrong.
    found = measure(RiskCoverage(), [[0.6, 0.4], [0.8, 0.2], [0.9, 0.1], [0.8, 0.2]], [1, 1, 0, 0])
    risks = [0, 0.5 / 2, 1 / 3, 2 / 4]
    assert_close(found, {"risk_coverage": double([[0.25, 0.5, 0.75, 1], risks]), "aurc": double(risks).mean()})


@pytest.mark.parametrize(("offset", "scale"), [(0, 1), (-5, 100), (1 - 1e-9, 1e-12)])
def test_separation_on_any_scale(offset, scale):
    # Of 1 to 20, the outliers beat 9.5, 18.5, 19 and 20. The threshold is 19, which two of them pass.
    metric = Separation()
    for scores, outliers in [(range(1, 11), False), ([10, 19], True), (range(11, 21), False), ([19.5, 30], True)]:
        metric.update(offset + scale * double(scores), outliers)
    assert_close(metric.compute(), {"auroc": double(67 / 80), "fpr95": double(0.5)})


def test_a_histogram_keeps_both_ends():
    metric = Histogram()
    metric.update(double([0, 0.04, 0.5, 1, 1 + 1e-7]))
    assert {bin: count for bin, count in enumerate(metric.compute().tolist()) if count} == {0: 2, 10: 1, 19: 2}


def test_mistakes_are_found_by_item_and_position():
    metric = ConfidentMistakes(2)
    metric.update(double([[0.99, 0.01], [0.3, 0.7], [0.1, 0.9]]), torch.tensor([0, 0, 0]), torch.tensor([4, 4, 4]))
    metric.update(double([[0.8, 0.2]]), torch.tensor([1]), torch.tensor([5]))
    assert metric.compute().tolist() == [[0.9, 4, 2, 1], [0.8, 5, 0, 0]]


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_every_metric_refuses_what_is_not_finite(value):
    rows, labels = double([[0.5, 0.5], [value, 0.5]]), torch.arange(2)
    for metric, args in [
        *((metric(), (rows, labels)) for metric in ROW_METRICS),
        *((metric, (rows, labels, labels)) for metric in (EpisodeSpread(), ConfidentMistakes(1))),
        *((metric, (rows[:, 0],)) for metric in (Share(), Histogram())),
        (Separation(), (rows[:, 0], True)),
    ]:
        with pytest.raises(FewShotError, match="not finite"):
            metric.update(*args)


def results(batches):
    """Every metric over some of 7 batches, which are the same in every process and full of ties."""
    random = torch.Generator().manual_seed(0)
    probabilities = torch.randint(4, (105, 4), generator=random).double().softmax(1)
    labels, items = torch.randint(4, (105,), generator=random), torch.arange(105) // 5
    metrics = [*(metric() for metric in ROW_METRICS), EpisodeSpread(), ConfidentMistakes(9), Share(), Histogram()]
    metrics.append(separation := Separation())
    for batch in batches:
        p, y, item = (x[15 * batch : 15 * batch + 15] for x in (probabilities, labels, items))
        for metric, args in zip(metrics, [*[(p, y)] * len(ROW_METRICS), *[(p, y, item)] * 2, *[(p[:, 0],)] * 2]):  # noqa: B905
            metric.update(*args)
        separation.update(p[:, 0], batch % 3 == 0)
    return [metric.compute() for metric in metrics]


def test_the_order_of_batches_changes_nothing():
    assert_close(results([6, 2, 0, 5, 1, 4, 3]), results(range(7)), rtol=0, atol=1e-12)


def in_a_process(rank, folder):
    torch.distributed.init_process_group("gloo", f"file://{folder}/meeting", world_size=2, rank=rank)
    # Uneven shares; then all for one process, and nothing for the other.
    torch.save([results(range(rank, 7, 2)), results(range(7 * rank))], folder / f"{rank}.pt")
    torch.distributed.destroy_process_group()


@pytest.mark.slow
def test_two_processes_give_what_one_does(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(in_a_process, (tmp_path,), nprocs=2)
    for rank in range(2):
        assert_close(torch.load(tmp_path / f"{rank}.pt"), [results(range(7))] * 2, rtol=0, atol=1e-12)


def test_spread_over_episodes():
    metric = EpisodeSpread()
    for episode, labels in [(4, [1, 1]), (0, [0, 0]), (1, [0, 0]), (2, [0, 1]), (3, [1, 1])]:
        metric.update(torch.tensor([[1.0, 0]] * 2), torch.tensor(labels), torch.tensor([episode] * 2))
    spread = metric.compute()  # The accuracies are 1, 1, 0.5, 0, 0.
    assert float(spread["ci95"]) == pytest.approx(1.96 * 0.5 / math.sqrt(5))
    assert float(spread["batch_std"]) == pytest.approx(math.sqrt(0.2))


def test_one_episode_has_no_spread():
    metric = EpisodeSpread()
    metric.update(torch.eye(2), torch.arange(2), torch.zeros(2).long())
    assert metric.compute() == {}
