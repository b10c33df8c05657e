import pytest
import torch
from torch.testing import assert_close

from fewshot_gp.gp.kernels import unit
from fewshot_gp.models.ensemble.whitening import fit_whitening
from tests.fakes import clusters


@pytest.mark.parametrize("width", [2, 12, 40], ids=["narrow", "square", "wide"])
@pytest.mark.parametrize("counts", [[2, 4, 6], [1, 1, 1]], ids=str)
def test_cosines_equal_those_of_the_dense_inverse_root(width, counts):
    train = clusters(counts, widths=[width], dtype=torch.float64)
    x, new = unit(train.features.encoded[0]), unit(torch.randn(7, width).double())
    means = torch.stack([x[train.labels == c].mean(0) for c in range(3)])
    within, between = x - means[train.labels], means - means.mean(0)
    variance = between.var(0) / between.var(0).mean()
    if len(x) > 3:
        variance = 0.25 * variance + 0.75 * within.var(0) / within.var(0).mean()
    scale = (variance + 0.3 + 25 / len(x) ** 2) ** -0.5
    deviations, ridge = (within * scale, 1 / 12) if len(x) > 3 else (between * scale, 2 / 3)
    scatter = deviations.T @ deviations
    values, vectors = torch.linalg.eigh(scatter + ridge * scatter.trace() * torch.eye(width))
    dense = unit((new - means.mean(0)) * scale @ vectors @ torch.diag(values**-0.5) @ vectors.T)
    fast = fit_whitening(x, train.labels, 3)(new)
    assert_close(fast @ fast.T, dense @ dense.T)


def test_copies_of_one_example_count_as_one_shot():
    x = unit(torch.randn(40, 80))
    single, copied = (fit_whitening(x.repeat(n, 1), torch.arange(40).repeat(n), 40)(x) for n in (1, 3))
    assert_close(single @ single.T, copied @ copied.T, rtol=0, atol=0.05)


def test_constant_features_whiten_to_nothing():
    x = unit(torch.rand(1, 8)).repeat(9, 1)
    assert not fit_whitening(x, torch.arange(9) % 3, 3)(x).any()
