import pytest
import torch
from torch.testing import assert_close

from fewshot_gp.calibration.folds import make_folds, rank_in_class
from tests.fakes import clusters, with_synthetic


def test_rank_follows_the_order_of_rows():
    assert rank_in_class(torch.tensor([2, 0, 2, 1, 0, 2])).tolist() == [0, 0, 1, 0, 1, 2]


def test_one_shot_has_no_fold():
    assert make_folds(clusters([1] * 5)) == []


@pytest.mark.parametrize("most", [2, 6])
@pytest.mark.parametrize("seed", range(10))
def test_every_class_keeps_a_row_and_weighs_the_same(seed, most):
    torch.manual_seed(seed)
    counts = torch.randint(1, most + 1, (6,))
    train = clusters(counts.tolist()).select(torch.randperm(int(counts.sum())))
    totals = torch.zeros(6)
    for fold in make_folds(train):
        assert len(train.labels[fold.kept].unique()) == 6
        assert not (fold.kept & fold.held_out).any()
        totals.index_add_(0, train.labels[fold.held_out], fold.weights)
    plural = counts > 1
    assert_close(totals[plural], (counts[plural].sum() / plural.sum()).expand(int(plural.sum())))
    assert totals[~plural].sum() == 0


def test_at_two_shots_whitening_keeps_some_pairs():
    assert [int((~fold.held_out).sum()) for fold in make_folds(clusters([2] * 6))] == [9] * 4


def test_large_sets_use_fewer_folds():
    assert [len(make_folds(clusters([16] * classes))) for classes in (50, 100, 200)] == [4, 2, 1]


@pytest.mark.parametrize("shots", [1, 3])
def test_synthetic_rows_are_never_held_out(shots):
    train = with_synthetic(clusters([shots] * 4))
    assert torch.equal(torch.stack([fold.held_out for fold in make_folds(train)]).any(0), ~train.synthetic)
