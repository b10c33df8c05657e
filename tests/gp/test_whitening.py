import pytest
import torch
from torch.testing import assert_close

from fewshot_gp.gp.kernels import unit
from fewshot_gp.gp.whitening import fit_whitening
from tests.fakes import clusters


@pytest.mark.parametrize("width", [5, 12, 40], ids=["narrow", "square", "wide"])
def test_cosines_equal_those_of_the_dense_inverse_root(width):
    train = clusters([2, 4, 6], widths=[width], dtype=torch.float64)
    x, new = unit(train.features.encoded[0]), unit(torch.randn(7, width).double())
    means = torch.stack([x[train.labels == c].mean(0) for c in range(3)])
    scatter = (x - means[train.labels]).T @ (x - means[train.labels])
    values, vectors = torch.linalg.eigh(scatter + scatter.trace() / 12 * torch.eye(width))
    dense = unit((new - means.mean(0)) @ vectors @ torch.diag(values**-0.5) @ vectors.T)
    fast = fit_whitening(x, train.labels, 3)(new)
    assert_close(fast @ fast.T, dense @ dense.T)


@pytest.mark.parametrize("copies", [1, 3])
def test_without_scatter_it_only_centres(copies):
    x = unit(torch.randn(4, 8))
    whitening = fit_whitening(x.repeat(copies, 1), torch.arange(4).repeat(copies), 4)
    assert_close(whitening(x), unit(x - x.mean(0)))
