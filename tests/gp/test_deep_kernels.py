"""What every base kernel must do."""

import math

import gpytorch
import pytest
import torch
from torch.testing import assert_close

from fewshot_gp.gp.deep_kernels import BASE_KERNELS
from fewshot_gp.gp.kernels import unit

pytestmark = pytest.mark.parametrize("name", BASE_KERNELS)
START = math.log(2)


def dense(name, x, y):
    if name == "linear":
        return x @ y.mT / x.shape[-1]
    if name in ("cosine", "polynomial"):
        cosines = torch.cosine_similarity(x[..., None, :], y[..., None, :, :], -1)
        return cosines if name == "cosine" else ((cosines + START) / (1 + START)) ** 2
    nu = {"laplacian": 0.5, "matern": 2.5}.get(name)
    kernel = gpytorch.kernels.MaternKernel(nu) if nu else gpytorch.kernels.RBFKernel()
    return kernel.double().initialize(lengthscale=START)(unit(x), unit(y)).to_dense()


def test_equals_its_formula(name):
    kernel, x, y = BASE_KERNELS[name]().double(), torch.randn(2, 5, 7).double(), torch.randn(2, 3, 7).double()
    expected = dense(name, x, x), dense(name, x, y), dense(name, y, y).diagonal(dim1=1, dim2=2)
    assert_close(kernel.blocks(x, y), expected, rtol=0, atol=1e-6)
    assert_close(kernel.gram(x), expected[0], rtol=0, atol=1e-6)


def test_is_positive_semi_definite_with_zero_and_repeated_rows(name):
    x = torch.randn(6, 3).double()
    gram = BASE_KERNELS[name]().double().gram(torch.cat([x, x, torch.zeros(2, 3)]))
    assert torch.linalg.eigvalsh(gram).min() > -1e-10


def test_its_gradient_is_right(name):
    assert torch.autograd.gradcheck(BASE_KERNELS[name]().double().gram, torch.randn(4, 3).double().requires_grad_())
