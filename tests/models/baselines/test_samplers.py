"""Each Gibbs posterior against importance sampling from the prior, on four labelled points of three classes."""

import numpy as np
import pytest
import torch
from torch.nn.functional import logsigmoid, one_hot
from torch.testing import assert_close

from fewshot_gp.encoders.backbones import FeatureFormat
from fewshot_gp.models.baselines import LogisticSoftmaxGibbs, OneVsEach
from fewshot_gp.models.baselines.episodic.polya_gamma import draw_polya_gamma
from fewshot_gp.records import Tasks

LABELS = torch.tensor([0, 1, 2, 0])


def one_vs_each(f):
    return logsigmoid(f[..., None] - f[..., None, :]).sum(-1) - logsigmoid(torch.zeros(()))


LIKELIHOODS = {LogisticSoftmaxGibbs: lambda f: logsigmoid(f).log_softmax(-1), OneVsEach: one_vs_each}


@pytest.mark.parametrize("baseline", LIKELIHOODS)
@pytest.mark.parametrize("rank", [2, 8], ids=["singular", "full"])
@pytest.mark.slow
def test_the_posterior_and_the_evidence_s_gradient_are_those_of_importance_sampling(baseline, rank):
    model = baseline(
        "frozen", FeatureFormat(rank), scale=4.0, batch_norm=False, chains=6000, train_sweeps=15, test_sweeps=15
    ).eval()
    features = torch.nn.functional.normalize(torch.randn(4, rank), dim=1)
    features = torch.cat([features, torch.nn.functional.normalize(features[:2] + 0.3 * torch.randn(2, rank), dim=1)])
    f = model.log_scale.exp().sqrt() * features @ torch.randn(300_000, rank, 3)
    logs = LIKELIHOODS[baseline](f)
    evidence = logs[:, range(4), LABELS].sum(-1)
    (slope,) = torch.autograd.grad(evidence.logsumexp(0), model.log_scale)

    def expect(values):
        return torch.einsum("s,s...->...", evidence.softmax(0), values[:, 4:]).detach()

    kernel, targets = model.gram(features[None]), one_hot(LABELS).T[None].float()
    given = model.sample(kernel[:, :4, :4], targets, 15)
    _, mean, variance = model.per_chain(given, targets, kernel[:, :4, 4:], kernel[:, range(4, 6), range(4, 6)])
    assert_close(mean[0].mean(0), expect(f), rtol=0, atol=0.06)
    assert_close((variance + mean.square())[0].mean(0), expect(f.square()), rtol=0.05, atol=0)
    assert expect(f).abs().max() > 0.5

    tasks = Tasks(features[None, :4], LABELS[None], features[None, 4:], 3)
    expected = expect(logs.softmax(-1))
    # One-vs-each multiplies its sigmoids' averages, as its paper does, and that is an approximation.
    assert_close(model.raw_outputs(tasks)[1][0], expected, rtol=0, atol=0.06 if baseline is OneVsEach else 0.015)

    model.loss(Tasks(features[None, :3], LABELS[None, :3], features[None, 3:4], 3), LABELS[None, 3:]).backward()
    assert float(-4 * model.log_scale.grad) == pytest.approx(float(slope), abs=0.05)


@pytest.mark.parametrize("count", [1, 2, 7, 60])
@pytest.mark.parametrize("tilt", [1e-3, -2.0, 30.0, 400.0])
def test_the_library_s_draws_have_the_right_mean(count, tilt):
    draws = draw_polya_gamma(torch.full((20_000,), count), torch.full((20_000,), tilt), np.random.default_rng(0))
    assert float(draws.mean()) == pytest.approx(count * np.tanh(tilt / 2) / (2 * tilt), rel=0.02)


def test_no_count_gives_zero_and_a_diverged_tilt_gives_nan():
    draws = draw_polya_gamma(torch.tensor([0, 1, 1]), torch.tensor([1, torch.nan, torch.inf]), np.random.default_rng(0))
    assert_close(draws, torch.tensor([0, torch.nan, torch.nan]), equal_nan=True)
