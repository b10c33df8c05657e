import numpy as np
import pytest
from scipy.stats import beta, binom

from fewshot_gp.calibration.intervals import balanced, interval, of_share
from fewshot_gp.evaluation.intervals import intervals, recalls


@pytest.mark.parametrize("counts", [(0.5, 0.5), (3, 0.2), (8, 4), (0.5, 30), (900, 100), (5e4, 9e3)])
def test_an_interval_holds_nine_tenths_and_is_no_wider_than_the_central_one(counts):
    (low, high), central = interval(*counts), beta.interval(0.9, *counts)
    assert beta.cdf(high, *counts) - beta.cdf(low, *counts) >= 0.9
    assert high - low <= central[1] - central[0] + 0.02


@pytest.mark.parametrize("rows", [3, 10, 50, 400])
def test_the_interval_of_a_share_holds_the_truth_nine_times_in_ten(rows):
    low, high = np.array([of_share(right / rows, rows) for right in range(rows + 1)]).T
    held = [binom.pmf(range(rows + 1), rows, p) @ ((low <= p) & (p <= high)) for p in np.linspace(0.3, 0.99, 70)]
    assert 0.86 < np.mean(held) < 0.97


def test_a_small_class_limits_what_a_balanced_accuracy_is_worth():
    assert balanced([1, 900], [2, 1000]) == pytest.approx((0.7, 8), rel=0.01)
    assert balanced([4, 6], [10, 10]) == pytest.approx((0.5, 20))


def test_every_accuracy_of_a_test_gets_an_interval_and_copies_widen_it():
    curves = {"confusion": [[0, 0, 90], [1, 0, 6], [1, 1, 4]], "reliability": [[100]], "ood/x/confidence": [40]}
    metrics = {"accuracy": 0.94, "zero_shot_accuracy": 0.5, "accuracy_answered": 1, "abstained": 0.2}
    metrics |= {"ood/x/accuracy": 0.3, "ood/x/matched": 0.5}
    found, copied = intervals(metrics, curves), intervals(metrics, curves, 0.25)
    assert found["accuracy_low"] < found["balanced_accuracy"] == 0.7 < found["accuracy_high"]
    for name in ("zero_shot_accuracy", "accuracy_answered", "ood/x/accuracy"):
        assert found[f"{name}_low"] < metrics[name] <= found[f"{name}_high"]
    assert copied["accuracy_low"] < found["accuracy_low"]
    assert [x[:3] for x in recalls(curves)] == [(1, 4, 10), (0, 90, 90)]
