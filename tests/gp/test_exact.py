import gpytorch
import pytest
import torch
from torch.testing import assert_close

from fewshot_gp.errors import FewShotError
from fewshot_gp.gp.exact import condition, solve
from fewshot_gp.gp.kernels import spherical_rbf, unit


class Reference(gpytorch.models.ExactGP):
    """A weighted sum of RBF kernels over two slices of the input, with a linear mean."""

    def __init__(self, x, y, slope, inverse_temperature, weights, noise):
        super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
        self.slope = slope
        parts = [gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel(active_dims=d)) for d in ((0, 1, 2), (3, 4))]
        self.kernel = parts[0] + parts[1]
        self.double()
        for part, weight in zip(self.kernel.kernels, weights, strict=True):
            part.outputscale, part.base_kernel.lengthscale = weight, inverse_temperature**-0.5
        self.likelihood.noise = noise

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(x @ self.slope, self.kernel(x))


@pytest.mark.parametrize("seed", range(3))
def test_mean_variance_and_marginal_likelihood_match_gpytorch(seed):
    torch.manual_seed(seed)
    x = torch.cat([unit(torch.randn(37, width).double()) for width in (3, 2)], 1)
    train, test = x[:30], x[30:]
    y, slopes = torch.eye(3).double()[torch.randint(3, (30,))], torch.randn(5, 3).double()
    inverse_temperature, noise, *weights = (torch.rand(4).double() * torch.tensor([5, 0.2, 1, 1]) + 0.01).unbind()

    def kernel(a, b):
        slices = (slice(0, 3), slice(3, 5))
        return sum(
            w * spherical_rbf(a[:, s] @ b[:, s].T, inverse_temperature) for w, s in zip(weights, slices, strict=True)
        )

    residuals = y - train @ slopes
    posterior = condition(kernel(train, train), residuals, noise)
    mean = test @ slopes + posterior.mean(kernel(test, train))
    variance = posterior.variance(kernel(test, train), sum(weights))

    covariance = posterior.covariance(kernel(test, train), kernel(test, test))

    for c in range(3):
        model = Reference(train, y[:, c], slopes[:, c], inverse_temperature, weights, noise)
        latent = model.eval()(test)
        assert_close(mean[:, c], latent.mean, rtol=0, atol=1e-9)
        assert_close(variance, latent.variance, rtol=0, atol=1e-9)
        assert_close(covariance, latent.covariance_matrix, rtol=0, atol=1e-9)


def test_the_fast_gradient_of_solve_is_right():
    root, right = torch.randn(6, 6).double().requires_grad_(), torch.randn(6, 2).double().requires_grad_()
    assert torch.autograd.gradcheck(lambda a, r: solve(a @ a.T + torch.eye(6), r), (root, right))


def test_variances_near_the_prior_keep_their_order_in_float32():
    posterior = condition(torch.eye(2), torch.ones(2, 1), 0.1)
    variance = posterior.variance(torch.tensor([[3e-5, 0], [2e-5, 0], [1e-5, 0]]), 1.0)
    assert variance[0] < variance[1] < variance[2] < 1


def test_leave_one_out_equals_fitting_without_each_row():
    x, y = torch.randn(8, 20).double(), torch.randn(8, 3).double()
    mean, variance = condition(x @ x.T, y, 0.3).leave_one_out(y, 0.3)
    for row in range(8):
        rest = torch.arange(8) != row
        posterior, cross = condition(x[rest] @ x[rest].T, y[rest], 0.3), x[row, None] @ x[rest].T
        assert_close(mean[row, None], posterior.mean(cross))
        assert_close(variance[row, None], posterior.variance(cross, x[row] @ x[row]))


def test_a_matrix_that_cannot_be_factored_says_what_to_do():
    with pytest.raises(FewShotError, match="float64"):
        condition(torch.ones(3, 3), torch.ones(3, 1), 0.0)
