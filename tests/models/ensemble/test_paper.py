import pytest
import torch
from torch.testing import assert_close

from fewshot_gp.errors import FewShotError
from fewshot_gp.evaluation.calibration_metrics import ExpectedCalibrationError
from fewshot_gp.gp.kernels import unit
from fewshot_gp.models.ensemble.paper_tuner import PaperTuner
from fewshot_gp.saved import SavedModel
from tests.fakes import clusters, with_synthetic


def rows(counts, seed=0, spread=1.0, dtype=torch.float32):
    examples = clusters(counts, spread=spread, prior=2, seed=seed, dtype=dtype)
    return examples._replace(features=examples.features._replace(prior=examples.features.prior / 100))


def test_it_starts_where_the_paper_does():
    gp = PaperTuner(rows([2, 2]), None, seed=0).gp.requires_grad_(False)
    assert [float(x.exp()) for x in (gp.log_noise, gp.log_gamma, gp.log_tau)] == pytest.approx([0.01, 1, 100])
    lengths = torch.cat(gp.lengths)
    assert len(lengths.unique()) == 52
    assert (lengths - 1).abs().max() <= 0.1


def test_the_rate_decays_along_a_cosine_and_the_loss_falls():
    tuner = PaperTuner(rows([4] * 3), None, seed=0)
    optimizer = tuner.make_optimizer()
    history = [(tuner.step(optimizer)["loss"], optimizer.param_groups[0]["lr"]) for _ in range(tuner.steps)]
    assert [history[step][1] for step in (0, 50, 99)] == pytest.approx([0.01, 0.005, 0], abs=1e-5)
    assert history[-1][0] < history[0][0]


def test_predictions_equal_the_papers_equations():
    train, test = rows([3, 3, 3], dtype=torch.float64), rows([2, 2, 2], seed=1, dtype=torch.float64)
    model = PaperTuner(train, rows([2] * 3, seed=2, dtype=torch.float64), seed=0, steps=5).fit()
    gp, kernel = model.gp, 0
    for old, new, length in zip(train.features.encoded, test.features.encoded, gp.lengths, strict=True):
        x = unit(torch.cat([old, new])) * length
        kernel += torch.exp(-(torch.cdist(x, x) ** 2) / 2)
    mean = gp.log_gamma.exp() * (gp.log_tau.exp() * torch.cat([train.features.prior, test.features.prior])).softmax(-1)
    gain = kernel[9:, :9] @ (kernel[:9, :9] + gp.noise * torch.eye(9)).inverse()
    expected = mean[9:] + gain @ (train.one_hot() - mean[:9])
    prediction = model.predict(test.features)
    assert_close(prediction.scores, expected)
    assert_close(prediction.raw_probabilities, expected.clamp(0, 1))
    assert_close(model.covariance(test.features), kernel[9:, 9:] - gain @ kernel[:9, 9:])
    assert_close(prediction.uncertainty, model.covariance(test.features).diagonal())


@pytest.mark.parametrize(
    ("counts", "validation", "objective", "given", "total"),
    [
        ([4, 4], None, None, 4, 8),
        ([1, 3], None, None, 3, 4),
        ([4, 4], [3, 3], None, 8, 14),
        ([1, 1], [3, 3], None, 2, 8),
        ([1, 1], None, None, 0, 2),
        ([4, 4], [3, 3], "marginal", 0, 8),
    ],
)
def test_which_rows_are_predicted_from_which(counts, validation, objective, given, total):
    tuner = PaperTuner(rows(counts), validation and rows(validation, seed=1), seed=0, objective=objective)
    assert (tuner.given, len(tuner.targets)) == (given, total)
    assert not given or tuner.targets[:given].sum(0).min() > 0


def test_synthetic_rows_are_given_and_never_predicted():
    tuner = PaperTuner(with_synthetic(clusters([2, 2]), count=3), None, seed=0)
    assert (tuner.given, len(tuner.targets)) == (8, 10)


SWITCHES = [{}, {"mean": "zero"}, {"mean": "constant"}, {"kernel": "laplacian"}, {"kernel": "matern"}]
SWITCHES += [{"lengths": "scalar"}, {"objective": "marginal"}]


def test_every_switch_changes_the_model_which_classifies_and_reloads(tmp_path):
    test, seen = rows([10] * 3, seed=1), set()
    for number, switch in enumerate(SWITCHES):
        model = PaperTuner(rows([4] * 3), None, seed=0, steps=10, **switch).fit()
        SavedModel("gp_ensemble", model).save(tmp_path / str(number))
        prediction = SavedModel.load(tmp_path / str(number)).predictor.predict(test.features)
        assert_close(prediction, model.predict(test.features), rtol=0, atol=0)
        assert (prediction.scores.argmax(-1) == test.labels).float().mean() > 0.75
        seen.add(float(prediction.scores[0, 0]))
    assert len(seen) == len(SWITCHES)


@pytest.mark.parametrize("validation", [None, [16] * 10])
def test_it_is_calibrated_on_held_out_rows(validation):
    model = PaperTuner(rows([16] * 10, spread=2.5), validation and rows(validation, 2, 2.5), seed=0, steps=20).fit()
    test = rows([100] * 10, seed=1, spread=2.5)
    assert ExpectedCalibrationError()(model.probabilities(test.features), test.labels) < 0.07


def test_one_shot_says_how_it_calibrated(caplog):
    PaperTuner(rows([1] * 4), None, seed=0, steps=2).fit()
    assert "one-shot rule" in caplog.text


@pytest.mark.parametrize(
    ("train", "switch", "message"),
    [
        (clusters([2, 2]), {"mean": "clip"}, "needs zero-shot scores"),
        (clusters([2, 2], prior=30), {}, "as cosines"),
        (clusters([1, 1]), {"objective": "predictive"}, "Use marginal"),
    ],
)
def test_a_switch_that_cannot_apply_is_refused(train, switch, message):
    with pytest.raises(FewShotError, match=message):
        PaperTuner(train, None, seed=0, **switch)
