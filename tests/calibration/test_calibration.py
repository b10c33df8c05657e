import pytest
import torch
from torch.nn.functional import softplus
from torch.testing import assert_close

from fewshot_gp.calibration.links import fit_softplus_link, fit_temperature, log_softplus_link


@pytest.mark.parametrize("temperature", [1e-3, 1.0, 300.0])
def test_the_true_temperature_is_found_on_any_scale(temperature):
    logits = 2 * torch.randn(20_000, 5)
    labels = torch.distributions.Categorical(logits=logits).sample()
    assert fit_temperature(logits * temperature, labels) == pytest.approx(temperature, rel=0.03)


def test_a_perfect_validation_set_does_not_make_the_model_certain():
    scores, labels = torch.eye(2).repeat(10, 1), torch.arange(2).repeat(10)
    assert (scores / fit_temperature(scores, labels)).softmax(-1).max() == pytest.approx(1 - 1 / 44, abs=1e-3)


def test_equal_scores_need_no_temperature():
    assert fit_temperature(torch.ones(4, 3), torch.tensor([0, 1, 2, 0])) == 1


def test_the_softplus_link_is_its_formula():
    scores = torch.randn(5, 4).double()
    weights = softplus(scores / 0.05) ** 3
    assert_close(log_softplus_link(scores, 3, 0.05).exp(), weights / weights.sum(-1, keepdim=True))


def test_the_softplus_link_is_finite_far_from_zero():
    scores = torch.tensor([[-1e4, -50, 0, 1e4]], requires_grad=True)
    output = log_softplus_link(scores, 5, 0.05)
    output[0, 0].backward()
    assert (output.diff() > 0).all()
    assert scores.grad.isfinite().all()


def test_the_true_softplus_link_is_found():
    scores = 0.2 * torch.randn(20_000, 5)
    labels = torch.distributions.Categorical(logits=log_softplus_link(scores, 2.0, 0.1)).sample()
    assert fit_softplus_link(scores, labels) == pytest.approx({"power": 2.0, "width": 0.1}, rel=0.2)
