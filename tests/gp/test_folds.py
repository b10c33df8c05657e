import pytest
import torch
from torch.testing import assert_close

from fewshot_gp.gp.ensemble.folds import make_folds, rank_in_class


def test_rank_follows_the_order_of_rows():
    assert rank_in_class(torch.tensor([2, 0, 2, 1, 0, 2])).tolist() == [0, 0, 1, 0, 1, 2]


def test_one_shot_has_no_fold():
    assert make_folds(torch.arange(5), 5) == []


@pytest.mark.parametrize("seed", range(20))
def test_every_class_keeps_a_row_and_weighs_the_same(seed):
    torch.manual_seed(seed)
    counts = torch.randint(1, 7, (6,))
    labels = torch.arange(6).repeat_interleave(counts)[torch.randperm(int(counts.sum()))]
    totals = torch.zeros(6)
    for fold in make_folds(labels, 6):
        assert len(labels[~fold.held_out].unique()) == 6
        totals.index_add_(0, labels[fold.held_out], fold.weights)
    plural = counts > 1
    assert_close(totals[plural], (counts[plural].sum() / plural.sum()).expand(int(plural.sum())))
    assert totals[~plural].sum() == 0
