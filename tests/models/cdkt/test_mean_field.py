import json
import math
from pathlib import Path

import pytest
import torch
from torch.nn.functional import one_hot
from torch.testing import assert_close

from fewshot_gp.gp.kernels import unit
from fewshot_gp.models.cdkt.likelihood import log_likelihood
from fewshot_gp.models.cdkt.mean_field import elbo, infer

REFERENCE = json.loads((Path(__file__).parent / "mean_field_reference.json").read_text())


def cosine(x, y):
    return unit(x) @ unit(y).mT


def double(values):
    return torch.tensor(values, dtype=torch.float64)


def problem(seed, points=6, classes=3):
    torch.manual_seed(seed)
    x = torch.randn(points, 10).double()
    return cosine(x, x), one_hot(torch.arange(points) % classes).T.double()


@pytest.mark.parametrize(
    "case", REFERENCE["cases"], ids=lambda case: f"tau={case['temperature']},a={case['prior_mean']}"
)
def test_matches_the_reference(case):
    support, query = double(REFERENCE["support"]), double(REFERENCE["query"])
    targets = one_hot(torch.tensor(REFERENCE["labels"])).T.double()
    posterior = infer(cosine(support, support), targets, case["temperature"], case["prior_mean"], sweeps=100)
    mean, variance = posterior.predict(cosine(support, query), double([1, 1]))
    found = {
        "support_mean": posterior.mean,
        "support_variance": posterior.variance,
        "query_mean": mean.T,
        "query_variance": variance.T,
        "elbo": elbo(posterior, targets, case["temperature"]),
    }
    for key, value in found.items():
        assert_close(value, double(case[key]), rtol=0, atol=1e-6)


@pytest.mark.parametrize("seed", range(3))
def test_equals_the_dense_posterior(seed):
    kernel, targets = problem(seed)
    posterior = infer(kernel, targets, 0.5, -1.0, sweeps=3)
    inverse, prior_mean = kernel.inverse(), torch.full((6,), -1.0).double()
    covariance = (inverse + torch.diag_embed(posterior.auxiliaries.omega / 0.25)).inverse()
    pull = (targets - posterior.auxiliaries.log_rate.exp()) / (2 * 0.5) + inverse @ prior_mean
    mean = (covariance @ pull[..., None])[..., 0]
    assert_close(posterior.mean, mean)
    assert_close(posterior.variance, covariance.diagonal(dim1=-2, dim2=-1))
    normal = torch.distributions.MultivariateNormal
    divergence = torch.distributions.kl_divergence(normal(mean, covariance), normal(prior_mean, kernel))
    assert_close(posterior.kl_divergence(), divergence.sum())


@pytest.mark.parametrize(("seed", "temperature"), [(0, 1.0), (1, 0.5), (2, 0.2)])
def test_the_bound_rises_and_stays_under_the_evidence(seed, temperature):
    kernel, targets = problem(seed)
    bounds = torch.stack(
        [elbo(infer(kernel, targets, temperature, 0.0, n), targets, temperature) for n in range(1, 12)]
    )
    assert (bounds.diff() > -1e-10).all()
    latents = torch.linalg.cholesky(kernel) @ torch.randn(50_000, 6, 3).double()
    evidence = (log_likelihood(latents, temperature) * targets.T).sum((1, 2)).logsumexp(0) - math.log(50_000)
    assert bounds[-1] < evidence


def test_a_batch_equals_its_episodes_one_by_one():
    kernels, targets = (torch.stack(part) for part in zip(*(problem(seed) for seed in range(4)), strict=True))
    batch = infer(kernels, targets, 0.2, -1.0, 5)
    for i in range(4):
        alone = infer(kernels[i], targets[i], 0.2, -1.0, 5)
        assert_close(batch.mean[i], alone.mean)
        assert_close(elbo(batch, targets, 0.2)[i], elbo(alone, targets[i], 0.2))


def test_at_convergence_the_cheap_gradient_is_the_whole_gradient():
    targets = problem(0)[1]

    def bound(x):
        return elbo(infer(cosine(x, x), targets, 0.5, -1.0, 100), targets, 0.5)

    assert torch.autograd.gradcheck(bound, torch.randn(6, 3).double().requires_grad_(), fast_mode=True)


@pytest.mark.parametrize("temperature", [0.05, 0.2, 1.0])
@pytest.mark.parametrize("prior_mean", [0.0, -5.0])
@pytest.mark.parametrize("make", [torch.zeros, torch.ones, torch.randn])
def test_degenerate_features_give_a_finite_loss_and_gradient(temperature, prior_mean, make):
    x, targets = make(85, 16).requires_grad_(), one_hot(torch.arange(85) % 5).T.float()
    bound = elbo(infer(cosine(x, x), targets, temperature, prior_mean, 2), targets, temperature)
    bound.backward()
    assert bound.isfinite()
    assert x.grad.isfinite().all()


@pytest.mark.parametrize("sweeps", [1, 5])
def test_a_point_with_a_whole_power_counts_as_that_many_copies(sweeps):
    x, targets, powers = torch.randn(4, 3).double(), one_hot(torch.arange(4) % 3).T.double(), torch.tensor([2, 1, 3, 1])
    copies, new = x.repeat_interleave(powers, 0), torch.randn(5, 3).double()
    weighted = infer(cosine(x, x), targets, 0.3, -1.0, sweeps, powers=powers[None].double())
    plain = infer(cosine(copies, copies), targets.repeat_interleave(powers, 1), 0.3, -1.0, sweeps)
    assert_close(weighted.predict(cosine(x, new), x.new_ones(5)), plain.predict(cosine(copies, new), x.new_ones(5)))
