import pytest
import torch
from torch.testing import assert_close

from fewshot_gp.models.cdkt.likelihood import log_likelihood, log_predictive_probabilities, predictive_probabilities


def test_a_cold_likelihood_picks_the_largest_negative_logit():
    assert_close(log_likelihood(torch.tensor([-3.0, -1, -2]), 1e-3).exp(), torch.tensor([0.0, 1, 0]))


def test_a_cold_likelihood_is_uniform_over_positive_logits():
    assert_close(log_likelihood(torch.tensor([3.0, -1, 2]), 1e-3).exp(), torch.tensor([0.5, 0, 0.5]))


def test_very_negative_logits_give_the_softmax():
    logits = torch.randn(4, 5).double()
    assert_close(log_likelihood(logits - 50, 0.5), (logits / 0.5).log_softmax(-1))


def test_quasi_random_probabilities_match_plain_sampling():
    mean, variance = torch.randn(6, 5) / 2 - 0.5, torch.rand(6, 5)
    sampled = log_likelihood(mean + variance.sqrt() * torch.randn(100_000, 6, 5), 0.2).exp().mean(0)
    assert_close(predictive_probabilities(mean, variance, 0.2, 256), sampled, rtol=0, atol=0.025)


def test_probabilities_do_not_depend_on_the_batch():
    mean, variance = torch.randn(6, 5), torch.rand(6, 5)
    assert_close(
        predictive_probabilities(mean, variance, 0.2, 64)[2], predictive_probabilities(mean[2], variance[2], 0.2, 64)
    )


@pytest.mark.parametrize("level", [-50.0, -5.0, -2.0, 0.0, 5.0])
@pytest.mark.parametrize("temperature", [0.05, 1.0])
def test_probabilities_agree_with_their_logarithms_at_any_level(level, temperature):
    mean, variance = level + torch.randn(9, 4), torch.rand(9, 4)
    slow = log_predictive_probabilities(mean.double(), variance.double(), temperature, 64).exp().float()
    torch.testing.assert_close(predictive_probabilities(mean, variance, temperature, 64), slow, rtol=0, atol=1e-4)
