"""Estimated shares are close, their intervals hold, and labels of a random sample mend a poor model."""

import numpy as np
import pytest
from scipy.special import softmax

from fewshot_gp.calibration import shares
from fewshot_gp.calibration.shares import UNKNOWN, Reliability, estimate, labels_needed

RELIABLE = Reliability(error=0.15, rows=60)


def images(random, chances, count=300, gap=2.0):
    """Labels, and the exact probabilities for equally common classes."""
    labels = random.choice(len(chances), count, p=chances)
    evidence = random.normal(size=(count, len(chances))) + gap * np.eye(len(chances))[labels]
    return labels, softmax(gap * evidence, 1), np.bincount(labels, minlength=len(chances)) / count


def first(labels, count):
    return np.where(np.arange(len(labels)) < count, labels, UNKNOWN)


def test_an_outbreak_is_estimated_better_than_by_counting():
    _, probabilities, truth = images(np.random.default_rng(0), [0.8, 0.1, 0.1], 2000, gap=1.3)
    counted = np.mean(probabilities.argmax(1) == 0)
    assert abs(estimate(probabilities, RELIABLE).shares[0] - truth[0]) < abs(counted - truth[0]) / 3


@pytest.mark.parametrize("seed", range(8))
def test_the_shares_sum_to_one_inside_their_intervals_for_any_pile(seed):
    random = np.random.default_rng(seed)
    count = int(random.choice([1, 2, 7, 200]))
    labels, probabilities, _ = images(
        random, random.dirichlet([0.5] * random.integers(2, 7)), count, 8 * random.random()
    )
    found = estimate(probabilities, Reliability(0.3, 2 + seed), first(labels, random.integers(count + 1)))
    assert found.shares.sum() == pytest.approx(1)
    assert ((found.low >= 0) & (found.low <= found.shares) & (found.shares <= found.high) & (found.high <= 1)).all()


def test_fewer_held_out_images_give_wider_intervals_however_large_the_pile():
    _, probabilities, _ = images(np.random.default_rng(0), [0.5, 0.3, 0.2], 5000)
    few, many = (estimate(probabilities, Reliability(0.15, rows)) for rows in (5, 500))
    assert (few.high - few.low > 2 * (many.high - many.low)).all()


def test_labels_make_the_intervals_hold_for_a_model_that_confuses_the_classes():
    random = np.random.default_rng(0)
    holds = []
    for _ in range(15):
        labels, probabilities, truth = images(random, [0.7, 0.2, 0.1])
        found = estimate(np.roll(probabilities, 1, 1), RELIABLE, first(labels, 50))
        holds.append((found.low <= truth) & (truth <= found.high))
    assert np.mean(holds) >= 0.85


def test_a_sample_of_a_large_pile_gives_the_intervals_of_all_its_rows(monkeypatch):
    _, probabilities, _ = images(np.random.default_rng(0), [0.9, 0.09, 0.01], 3000)
    whole = estimate(probabilities, RELIABLE)
    monkeypatch.setattr(shares, "_MOST_CELLS", 900)
    np.testing.assert_allclose(estimate(probabilities, RELIABLE), whole, atol=0.01)


def test_the_number_of_labels_that_it_asks_for_gives_about_the_width():
    labels, probabilities, _ = images(np.random.default_rng(0), [0.6, 0.4], 500)
    needed = labels_needed(probabilities, Reliability(0.15, 6), first(labels, 0), 0.08)
    found = estimate(probabilities, Reliability(0.15, 6), first(labels, needed))
    assert 10 < needed < 300
    assert (found.high - found.low).max() == pytest.approx(0.08, abs=0.025)
