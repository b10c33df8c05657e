"""The closed forms agree with refitting, and the probabilities allow for how the images were collected."""

import numpy as np
import pytest
import torch

from fewshot_gp.encoders.taps import GRID_PLACES
from fewshot_gp.models.multi_label.calibration import sampling_weights
from fewshot_gp.models.multi_label.evidence import BestPlaces, Tagged
from fewshot_gp.models.multi_label.predictor import MultiLabelPredictor, Roles
from fewshot_gp.models.multi_label.regression import Regression
from fewshot_gp.records import Features


def problem(seed):
    torch.manual_seed(seed)
    targets = (torch.rand(14, 4) < 0.4).float()
    targets[:, 1:][torch.rand(14, 3) < 0.3] = torch.nan
    return targets, torch.randint(9, (14,)).unique(return_inverse=True)[1]


def refitted(kernel, noise, targets, groups, row, label):
    """The rows and coefficients of a GP for one label, without a row's group."""
    kept = (groups != groups[row]) & ~targets[:, label].isnan()
    among = kernel[kept][:, kept] + noise * torch.eye(int(kept.sum()))
    return kept, torch.linalg.solve(among, (targets[:, label] - targets[:, label].nanmean())[kept].to(kernel))


@pytest.mark.parametrize("seed", range(3))
def test_held_out_means_are_those_of_refitting_without_the_group_and_the_unknown_cells(seed):
    targets, groups = problem(seed)
    rows = torch.randn(14, 6).double()
    kernel = rows @ rows.mT
    found = Regression(kernel + 0.3 * torch.eye(14), targets).held_out(kernel, groups)
    for row, label in np.ndindex(14, 4):
        kept, coefficients = refitted(kernel, 0.3, targets, groups, row, label)
        assert found[row, label] == pytest.approx(float(kernel[row, kept] @ coefficients), abs=1e-5)


def test_held_out_local_evidence_is_that_of_refitting():
    targets, groups = problem(0)
    grids = torch.randn(14, GRID_PLACES, 5)
    found = BestPlaces(grids.flatten(1), targets).held_out(groups)
    grids = grids - grids.mean((0, 1))
    grids /= grids.mean(1).norm(dim=1).mean()
    means = grids.mean(1)
    for row, label in np.ndindex(14, 4):
        kept, coefficients = refitted(means @ means.mT, 1, targets, groups, row, label)
        best = (grids[row] @ means[kept].mT @ coefficients).topk(2).values.mean()
        assert found[row, label] == pytest.approx(float(best), abs=1e-4)


def test_weights_bring_a_collection_of_each_label_closer_to_the_true_frequencies():
    frequencies = np.array([0.6, 0.3, 0.1, 0.05])
    pool = np.random.default_rng(0).random((20_000, 4)) < frequencies
    targets = np.concatenate([pool[pool[:, label]][:100] for label in range(4)]).astype(float)
    weighted = np.average(targets, 0, sampling_weights(targets))
    truth = pool[pool.any(1)].mean(0)
    assert abs(weighted - truth).sum() < 0.7 * abs(targets.mean(0) - truth).sum()


def fitted(targets, rows, grids=None):
    encoded = [rows] if grids is None else [rows, grids.flatten(1)]
    train = Tagged(encoded, [x[:, None][:, :0] for x in encoded], targets, torch.arange(len(rows)))
    return MultiLabelPredictor.fit(train, Roles(grid=None if grids is None else 1))


@pytest.mark.parametrize(("count", "labels"), [(2, 1), (2, 2), (5, 3), (60, 2)])
def test_few_rows_and_a_common_label_give_probabilities_that_rank_new_rows(count, labels):
    def rows(targets):
        return 1 + 3 * targets @ torch.eye(labels, 12) + 0.3 * torch.randn(len(targets), 12)

    targets = torch.eye(max(2, labels))[torch.arange(count).clamp_max(max(2, labels) - 1), :labels]
    new = (torch.rand(200, labels) < 0.5).float()
    logits, variance = fitted(targets, rows(targets)).logits(Features((rows(new),)))
    assert torch.cat([logits.flatten(), variance]).isfinite().all()
    assert all(logits[new[:, n] == 1, n].mean() > logits[new[:, n] == 0, n].mean() for n in range(labels))


def test_local_evidence_counts_only_where_it_helps():
    targets = (torch.rand(80, 3) < 0.4).float()
    grids = 0.3 * torch.randn(80, GRID_PLACES, 8)
    useless = fitted(targets, targets @ torch.randn(3, 12) + torch.randn(80, 12), grids).link.factors[2]
    grids[:, :3, :3] += 3 * targets.diag_embed()
    assert fitted(targets, torch.randn(80, 12), grids).link.factors[2] > max(1, 4 * useless)
