"""The threshold keeps its false alarm rate, and near copies are held out together."""

import pytest
import torch

from fewshot_gp.models.anomaly.groups import find_groups
from fewshot_gp.models.anomaly.p_values import Alarm, GoodScores, images_needed

LOW_VIEWS = torch.tensor([1e-6, 100])


def independent(scores):
    return GoodScores(scores, torch.arange(len(scores)), LOW_VIEWS)


@pytest.mark.parametrize(("rate", "needed"), [(0.05, 19), (0.1, 9), (0.01, 99), (0.03, 33)])
def test_a_rate_is_guaranteed_from_enough_images(rate, needed):
    assert images_needed(rate) == needed
    calibrated = [Alarm.of(independent(torch.rand(count)), rate).calibrated for count in (needed - 1, needed)]
    assert calibrated == [False, True]


@pytest.mark.parametrize("count", [19, 40, 57])
def test_the_rate_holds_for_any_distribution(count):
    scores = torch.randn(1000, count + 50).abs() ** 3
    flagged = [(x[count:] > Alarm.of(independent(x[:count]), 0.05).threshold).double().mean() for x in scores]
    assert 0.025 < torch.stack(flagged).mean() < 0.056


@pytest.mark.parametrize("count", [4, 16])
def test_the_rate_roughly_holds_under_the_model(count):
    scores = (0.27 * torch.randn(100, count + 200) - 2).exp()
    flagged = [(x[count:] > Alarm.of(independent(x[:count]), 0.05).threshold).double().mean() for x in scores]
    assert 0.02 < torch.stack(flagged).mean() < 0.09


@pytest.mark.parametrize("count", [0, 2, 19, 39, 70])
@pytest.mark.parametrize("rate", [0.001, 0.05, 0.1, 0.5])
def test_an_image_is_flagged_exactly_if_its_p_value_is_at_most_the_rate(count, rate):
    good = GoodScores(torch.rand(count), torch.arange(count), torch.tensor([0.2, 2]))
    alarm = Alarm.of(good, rate)
    scores = torch.cat([3 * torch.rand(500), alarm.scores, torch.tensor([0, 1e6])])
    assert ((alarm.p_values(scores) <= rate) == (scores > alarm.threshold)).all()


def test_copies_count_as_one_image():
    scores, new = torch.rand(20), torch.rand(50)
    copied = torch.cat([torch.arange(20), torch.zeros(7).long()])
    with_copies = Alarm.of(GoodScores(scores[copied], copied, LOW_VIEWS), 0.05)
    torch.testing.assert_close(with_copies.p_values(new), Alarm.of(independent(scores), 0.05).p_values(new))


def test_copies_that_were_not_recognised_do_not_make_the_threshold_tiny():
    copies = GoodScores(torch.tensor([0.002, 0.002]), torch.arange(2), torch.tensor([0.1, 1]))
    assert Alarm.of(copies, 0.05).threshold > 0.1


@pytest.mark.parametrize("held_out", [[], [0.1, 0.5], [0.05, 0.3, 0.55]])
@pytest.mark.parametrize("view", [0.1, 0.9])
def test_a_blot_is_flagged_however_uncertain_the_model_is(held_out, view):
    good = GoodScores(torch.tensor(held_out), torch.arange(len(held_out)), torch.tensor([view, 0.6]))
    assert Alarm.of(good, 0.05).threshold < 0.6


def descriptors(kinds, parts, copies):
    rows = 3 * torch.randn(kinds, 1, 1, 64) + torch.randn(kinds, parts, 1, 64)
    return (20 + rows + 0.05 * torch.randn(kinds, parts, copies, 64)).flatten(0, 2)


@pytest.mark.parametrize(
    ("kinds", "parts", "copies"), [(1, 2, 2), (1, 6, 3), (1, 30, 1), (2, 8, 1), (2, 10, 2), (3, 20, 1)]
)
def test_copies_are_grouped_and_variants_of_a_product_are_not(kinds, parts, copies):
    groups = find_groups(descriptors(kinds, parts, copies), [None] * (kinds * parts * copies)).view(-1, copies)
    assert (groups == groups[:, :1]).all()
    assert len(groups.unique()) == kinds * parts


def test_named_groups_are_kept():
    assert find_groups(descriptors(1, 5, 1), ["a", None, "a", "b", None]).tolist() == [0, 1, 0, 2, 3]
