import pytest
import torch
from fewshot_gp.methods.gda import fit_gda
from fewshot_gp.methods.linear_probe import fit_probe
from sklearn.linear_model import LogisticRegression
from torch.testing import assert_close

from fewshot_gp.evaluation.calibration_metrics import ExpectedCalibrationError
from fewshot_gp.methods import GDA, LinearProbe
from fewshot_gp.predictors.linear import LinearSearch, joined
from tests.fakes import clusters


@pytest.mark.parametrize("classes", [2, 4])
def test_the_probe_gives_scikit_learns_probabilities(classes):
    train, test = (clusters([5] * classes, spread=3, seed=seed, dtype=torch.float64) for seed in (0, 1))
    expected = LogisticRegression(C=10).fit(joined(train.features), train.labels).predict_proba(joined(test.features))
    assert_close(fit_probe(train, 10).predict(test.features).probabilities, torch.tensor(expected), rtol=0, atol=1e-5)


def test_gda_is_bayes_rule_for_gaussians_that_share_a_covariance():
    train, test = (clusters([3, 9, 5], spread=9, seed=seed, dtype=torch.float64) for seed in (0, 1))
    x = joined(train.features)
    means = torch.stack([x[train.labels == c].mean(0) for c in range(3)])
    scatter = (x - means[train.labels]).T @ (x - means[train.labels])
    normal = torch.distributions.MultivariateNormal(means, (scatter + scatter.trace() / 17 * torch.eye(52)) / 52)
    expected = normal.log_prob(joined(test.features)[:, None]).softmax(-1)
    assert_close(fit_gda(train, 1.0).predict(test.features).probabilities, expected)


@pytest.mark.parametrize("method", [GDA, LinearProbe])
@pytest.mark.parametrize("validated", [False, True])
def test_held_out_rows_calibrate_it(method, validated):
    train, validation, test = (clusters([n] * 10, spread=2.5, seed=seed) for seed, n in enumerate((16, 16, 100)))
    model = method().build_tuner(train, validation if validated else None, seed=0).fit()
    assert ExpectedCalibrationError()(model.predict(test.features).probabilities, test.labels) < 0.08


@pytest.mark.parametrize("method", [GDA, LinearProbe])
def test_one_shot_works_and_says_that_it_is_uncalibrated(method, caplog):
    model, test = (
        method().build_tuner(clusters([1] * 4, spread=0.3), None, 0).fit(),
        clusters([5] * 4, spread=0.3, seed=1),
    )
    assert torch.equal(model.predict(test.features).scores.argmax(-1), test.labels)
    assert "nothing is calibrated" in caplog.text


def test_the_search_keeps_the_most_accurate_setting():
    def fit(train, sign):
        model = fit_gda(train, 1.0)
        model.weight, model.bias = sign * model.weight, sign * model.bias
        return model

    train = clusters([4] * 3)
    assert_close(LinearSearch(fit, [-1, 1, 0], train, None).fit().weight, fit_gda(train, 1.0).weight)
