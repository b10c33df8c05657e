"""The GP on patches agrees with its dense, naive form."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from fewshot_gp.gp.kernels import unit
from fewshot_gp.models.anomaly import patch_gp
from fewshot_gp.models.anomaly.neighbours import nearest
from fewshot_gp.models.anomaly.patch_gp import PatchGP, choose_inducing


def rows(count):
    return unit(torch.randn(count, 12) + 1)


def covariance(first, second, good):
    def k(x, y):
        return (x.double() @ y.double().mT - 1).exp()

    return k(first, second) - k(first, good) @ (k(good, good) + 0.005 * torch.eye(len(good))).inverse() @ k(
        good, second
    )


def without_defects(good):
    return PatchGP(good, good[:0], torch.zeros(0))


def test_the_score_is_the_posterior_variance():
    good, new = rows(60), rows(20)
    expected = covariance(new, new, good).diagonal().float()
    assert_close(without_defects(good).scores(new), expected, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("removed", [0, 1, 25, 60])
def test_holding_patches_out_is_fitting_without_them(removed):
    good, new = rows(60), rows(20)
    without = torch.randperm(60) < removed
    expected = covariance(new, new, good[~without]).diagonal().float()
    assert_close(without_defects(good).scores(new, without), expected, atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize("removed", [0, 25])
def test_known_defects_add_a_posterior_mean(removed):
    good, defects, new = rows(60), rows(4), rows(30)
    lifts = torch.rand(4)
    among = covariance(defects, defects, good)
    noise = 0.005 + patch_gp._DEFECT_NOISE * among.diagonal().mean()
    weights = (among + noise * torch.eye(4)).inverse() @ (lifts * among.diagonal())
    without = torch.randperm(60) < removed
    mean = covariance(new, defects, good[~without]) @ weights
    expected = covariance(new, new, good[~without]).diagonal() + mean.clamp_min(0)
    assert_close(PatchGP(good, defects, lifts).scores(new, without), expected.float(), atol=3e-4, rtol=1e-3)


@pytest.mark.parametrize("seed", range(3))
def test_the_inducing_patches_cover_a_rare_kind_of_patch(seed):
    torch.manual_seed(seed)
    common, rare = unit(torch.ones(2000, 12) + 0.02 * torch.randn(2000, 12)), unit(torch.randn(5, 12))
    chosen = choose_inducing(torch.cat([common, rare]), 70, np.random.default_rng(seed))
    assert len(chosen.unique()) == 70
    assert (chosen >= 2000).sum() == 5


def test_identical_patches_can_be_chosen_among():
    same = rows(1).expand(100, -1)
    chosen = choose_inducing(same, 40, np.random.default_rng(0))
    assert without_defects(same[chosen]).scores(same[:1]) < 0.001


def test_the_nearest_neighbour_is_found_across_parts_of_the_bank(monkeypatch):
    monkeypatch.setattr("fewshot_gp.models.anomaly.neighbours._BANK_ROWS_AT_ONCE", 7)
    bank, new, without = rows(30), rows(9), torch.rand(30) < 0.5
    expected = torch.cdist(new, bank).masked_fill(without, torch.inf).min(1)
    assert_close(nearest(new, bank, without), tuple(expected))
