from functools import partial

import gpytorch
import pytest
import torch
from torch.testing import assert_close

from fewshot_gp.gp.kernels import RADIAL_KERNELS, unit
from fewshot_gp.models.ensemble.evidence import lower_kernel, negative_log_likelihood

REFERENCES = {
    "rbf": gpytorch.kernels.RBFKernel,
    "laplacian": partial(gpytorch.kernels.MaternKernel, nu=0.5),
    "matern": partial(gpytorch.kernels.MaternKernel, nu=2.5),
}


@pytest.mark.parametrize("name", RADIAL_KERNELS)
def test_a_kernel_is_1_at_0_and_its_slope_is_its_derivative(name):
    base, squared = RADIAL_KERNELS[name], torch.linspace(0.01, 9, 50).double().requires_grad_()
    assert base(torch.zeros(())) == 1
    assert_close(base.slope(squared, base(squared)), torch.autograd.grad(base(squared).sum(), squared)[0])


@pytest.mark.parametrize("name", RADIAL_KERNELS)
@pytest.mark.parametrize("vector", [True, False], ids=["vector", "scalar"])
@pytest.mark.parametrize(("rows", "given"), [(20, 0), (20, 19), (300, 0), (300, 140)])
def test_loss_and_gradients_equal_autograd_through_gpytorch(name, vector, rows, given):
    features = [unit(torch.randn(rows, width).double()) for width in (4, 7)]
    lengths = [(0.5 + torch.rand(x.shape[1] if vector else 1).double()).requires_grad_() for x in features]
    residuals, noise = torch.randn(rows, 3).double().requires_grad_(), torch.tensor(0.2).double().requires_grad_()
    reference = REFERENCES[name]().double()
    reference.lengthscale = 1.0
    scaled = [x * length for x, length in zip(features, lengths, strict=True)]
    kernel = sum(reference(x).to_dense() for x in scaled)

    def evidence(n):
        normal = torch.distributions.MultivariateNormal(torch.zeros(n).double(), kernel[:n, :n] + noise * torch.eye(n))
        return normal.log_prob(residuals[:n].T).sum()

    dense = (evidence(given) if given else 0) - evidence(rows)
    fast = negative_log_likelihood(features, lengths, residuals, noise, RADIAL_KERNELS[name], given)
    assert_close(lower_kernel([x.detach() for x in scaled], RADIAL_KERNELS[name]).tril(), kernel.tril())
    assert_close(fast, dense, rtol=1e-6, atol=0)
    inputs = [residuals, noise, *lengths]
    assert_close(torch.autograd.grad(2 * fast, inputs), torch.autograd.grad(2 * dense, inputs), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", RADIAL_KERNELS)
def test_duplicate_rows_give_a_sound_gradient_in_float32(name):
    x, residuals = unit(torch.randn(10, 64)).repeat(3, 1), torch.randn(10, 2).repeat(3, 1)
    gradients = []
    for dtype in (torch.float32, torch.float64):
        length = torch.ones(64, dtype=dtype, requires_grad=True)
        noise = torch.tensor(0.01, dtype=dtype)
        negative_log_likelihood([x.to(dtype)], [length], residuals.to(dtype), noise, RADIAL_KERNELS[name]).backward()
        gradients.append(length.grad.double())
    assert torch.cosine_similarity(*gradients, dim=0) > 0.99
