import copy
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from torch.testing import assert_close

from fewshot_gp.encoders.registry import load_encoder
from fewshot_gp.evaluation.calibration_metrics import ExpectedCalibrationError
from fewshot_gp.gp.kernels import unit
from fewshot_gp.models.baselines import (
    BASELINES,
    GDA,
    CLIPAdapter,
    EnsCaFo,
    EnsLP,
    EnsLPZeroShot,
    LinearProbe,
    TipAdapter,
    TipAdapterF,
)
from fewshot_gp.models.baselines.frozen.base import FrozenBaseline, Problem, Text
from fewshot_gp.models.baselines.frozen.coop import Prompted
from fewshot_gp.models.baselines.frozen.gda import fit_gda
from fewshot_gp.models.baselines.frozen.linear_probe import fit_probe
from fewshot_gp.models.baselines.frozen.scores import LinearPredictor, joined
from fewshot_gp.models.baselines.frozen.search import Search
from fewshot_gp.models.baselines.frozen.soft_prompts import SoftPrompts
from fewshot_gp.models.baselines.frozen.tip_adapter import ALPHAS, BETAS
from fewshot_gp.records import Features
from fewshot_gp.saved import SavedModel
from tests.commands import ensemble, metrics
from tests.fakes import clusters, feature_arrays

NEED_CLIP = [baseline for baseline in BASELINES if issubclass(baseline, FrozenBaseline) and baseline.needs != "nothing"]


def with_cosines(counts, widths=(12,), seed=0, spread=1.5):
    """The prior is the cosines with text embeddings that say nothing. Returns the rows, and that text."""
    rows = clusters(counts, widths, spread, seed=seed)
    text = unit(torch.randn(len(counts), widths[0], generator=torch.Generator().manual_seed(7)) + 10)
    return rows._replace(features=Features.with_prior(rows.features.encoded, 0, text)), Text([], text, None)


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
    assert_close(fit_gda(train, 1.0).predict(test.features).raw_probabilities, expected)


def test_tip_adapter_adds_each_training_image_s_vote_to_the_zero_shot_logits():
    (train, _), (test, _) = with_cosines([2, 3, 1]), with_cosines([1] * 3, seed=1)
    expected = 100 * test.features.prior
    for key, label in zip(train.features.encoded[0], train.labels, strict=True):
        expected[:, label] += 2 * torch.exp(-3 * (1 - torch.cosine_similarity(test.features.encoded[0], key[None])))
    assert_close(TipAdapter((2.0,), (3.0,)).start(Problem(train, None, None), None).scores(test.features), expected)


def test_cafo_weighs_its_caches_by_their_agreement_with_clip():
    (train, _), (test, _) = with_cosines([2] * 4, (12, 5)), with_cosines([1] * 4, (12, 5), seed=1)

    def z(x):
        return (x - x.mean()) / x.std()

    pairs, clip = zip(test.features.encoded, train.features.encoded, strict=True), 100 * test.features.prior[0]
    caches = [z(torch.exp(torch.cosine_similarity(x[:1], keys) - 1) @ train.one_hot()) for x, keys in pairs]
    weights = torch.stack([cache @ z(clip) for cache in caches]).softmax(0)
    found = EnsCaFo().start(Problem(train, None, None), 1e-3).scores(test.features)
    assert_close(found[0], clip + 0.6 * weights @ torch.stack(caches))


@pytest.mark.parametrize(("baseline", "widths"), [(TipAdapter(), (12,)), (TipAdapterF(), (12,)), (EnsCaFo(), (12, 5))])
def test_variants_scored_together_are_those_scored_alone(baseline, widths):
    (train, _), (test, _) = with_cosines([2, 3, 1], widths), with_cosines([4] * 3, widths, seed=1)
    variants = baseline.variants(baseline.start(Problem(train, None, None), baseline.settings()[0]))
    assert_close(list(baseline.variant_scores(variants, test.features)), [x.scores(test.features) for x in variants])


def test_ens_lp_averages_probabilities():
    train, _ = with_cosines([3] * 4, (12, 5))
    alone = (train._replace(features=Features((x,))) for x in train.features.encoded)
    members = [fit_probe(rows, 10).predict(rows.features).raw_probabilities for rows in alone]
    plain = EnsLP().start(Problem(train, None, None), 10)
    assert_close(plain.scores(train.features).exp(), sum(members) / 2)
    with_clip = EnsLPZeroShot().variants(plain)[0].scores(train.features).exp()
    assert_close(with_clip, (sum(members) + (100 * train.features.prior).softmax(-1)) / 3)


def test_soft_prompts_of_real_words_are_those_words(clip_name):
    clip = load_encoder(clip_name)
    tower = SoftPrompts(clip)
    words = tower.words(clip.tokenize(["one photo of"])[0, 1:4])
    assert_close(
        tower(words, ["red.", "a blue jay."]), clip.text_features(["one photo of red.", "one photo of a blue jay."])
    )


def test_coop_s_classes_in_parts_give_the_same_gradient(clip_name, monkeypatch):
    model = Prompted(SoftPrompts(load_encoder(clip_name)), ["red.", "green.", "sky blue."], torch.randn(4, 16))
    model.context.requires_grad_()
    whole = torch.autograd.grad(model.weight()[0].sum(), model.context)
    monkeypatch.setattr("fewshot_gp.models.baselines.frozen.coop._CLASSES_AT_ONCE", 2)
    assert_close(torch.autograd.grad(model.weight()[0].sum(), model.context), whole, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("baseline", [GDA(), LinearProbe(), EnsLP()], ids=lambda baseline: baseline.name)
@pytest.mark.parametrize(("shots", "validated"), [(16, True), (16, False), (4, False), (2, False)])
def test_held_out_rows_calibrate_it(baseline, shots, validated):
    """A fold has fewer shots than the final fit, so a score's scale must not depend on them."""
    train, validation, test = (clusters([n] * 30, spread=1.6, seed=seed) for seed, n in enumerate((shots, 16, 50)))
    model = Search(baseline, train, validation if validated else None, 0).fit()
    assert ExpectedCalibrationError()(model.predict(test.features).probabilities, test.labels) < (
        0.08 if validated else 0.2
    )


def test_one_shot_works_and_says_that_it_is_uncalibrated(caplog):
    model, test = Search(GDA(), clusters([1] * 4, spread=0.3), None, 0).fit(), clusters([5] * 4, spread=0.3, seed=1)
    assert torch.equal(model.predict(test.features).scores.argmax(-1), test.labels)
    assert "nothing is calibrated" in caplog.text


def test_the_search_keeps_the_most_accurate_setting():
    @dataclass
    class Signed(FrozenBaseline):
        def settings(self):
            return [-1, 1, 0]

        def start(self, problem, sign):
            model = fit_gda(problem.train, 1.0)
            return LinearPredictor(sign * model.weight, sign * model.bias)

    train = clusters([4] * 3)
    assert_close(Search(Signed(), train, None, 0).fit().weight, fit_gda(train, 1.0).weight)


@pytest.mark.parametrize(
    "baseline",
    [TipAdapterF((1.0, 50.0), (1.0,), (0.01,), 4), EnsCaFo((1.0, 20.0), (1.0,), epochs=4), CLIPAdapter(epochs=20)],
    ids=lambda baseline: baseline.name,
)
@pytest.mark.parametrize("validated", [False, True])
def test_training_overcomes_a_useless_prior_and_resumes_exactly(baseline, validated, tmp_path):
    (train, text), (validation, _), (test, _) = (with_cosines([8] * 3, (32,), seed, 1.0) for seed in range(3))
    first, second = (Search(baseline, train, validation if validated else None, 0, text) for _ in range(2))
    for _ in range(first.epochs + 2):
        first.step(None)
    second.resume(copy.deepcopy(first.progress()))
    for search in (first, second):
        for _ in range(search.steps - search.epochs - 2):
            search.step(None)
    SavedModel(baseline.name, second.predictor()).save(tmp_path / "model")
    found = SavedModel.load(tmp_path / "model").predictor.predict(test.features)
    assert_close(found, first.predictor().predict(test.features), rtol=0, atol=0)
    assert (found.scores.argmax(-1) == test.labels).float().mean() > 0.7


@pytest.mark.parametrize("baseline", NEED_CLIP, ids=lambda baseline: baseline.name)
def test_a_baseline_that_needs_clip_says_so(baseline, refused):
    assert "needs CLIP" in refused("-c", "demo.yaml", "--method", baseline.name)
    np.savez("plain.npz", **{key: x for key, x in feature_arrays().items() if "prior" not in key})
    assert "needs CLIP" in refused("-c", "gp_features.yaml", "--data.path", "plain.npz", "--method", baseline.name)


def test_a_baseline_of_clip_alone_loads_no_other_encoder_in_training_or_later(train, clip_name):
    args = [*ensemble(clip_name), "--data.encoders", f"[timm:no_such_model, {clip_name}]"]
    train(*args, "--method", "tip_adapter", "--output_dir", "a")
    train(*args, "--from_model", "a/model", "--output_dir", "b")
    assert metrics("a") == metrics("b")


@pytest.mark.parametrize(("rows", "epochs"), [(2, 100), (256, 100), (257, 50), (1024, 25), (1600, 20), (16_000, 20)])
def test_a_cache_is_trained_for_at_least_100_steps(rows, epochs):
    train = clusters([rows - 1, 1], (2,))
    assert [baseline.count_epochs(train) for baseline in (TipAdapterF(), EnsCaFo(), EnsCaFo(epochs=3))] == [
        epochs,
        epochs,
        3,
    ]


@pytest.mark.parametrize(
    ("method", "own", "former"),
    [
        ("tip_adapter", [], ["--model.alphas", list(ALPHAS), "--model.betas", list(BETAS)]),
        ("tip_adapter", ["--model.alphas", [2]], ["--model.betas", list(BETAS)]),
        ("tip_adapter_f", ["--model.lrs", [0.01]], ["--model.epochs", 20]),
        ("ens_cafo", ["--model.lrs", [0.01]], ["--model.epochs", 20]),
    ],
)
@pytest.mark.slow
def test_a_run_that_began_with_a_former_default_keeps_it(method, own, former, train, refused, clip_name):
    args = [*ensemble(clip_name), "--method", method, *own, "--output_dir", "run"]
    train(*args, *former)
    before = metrics("run")
    assert "already finished" in train(*args).out
    Path("run/metrics.json").unlink()
    assert "Resuming" in train(*args).err
    assert metrics("run") == before
    assert "other settings" in refused(*args, "--model.betas", [3])
