"""A pile of rows with few labels or none."""

import copy
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from fewshot_gp import GPEnsembleClassifier, ImageClassifier, Pile, report
from fewshot_gp.encoders.registry import load_encoder
from fewshot_gp.errors import FewShotError
from fewshot_gp.gp.kernels import unit
from fewshot_gp.models.pile import state
from tests import fakes
from tests.commands import CDKT, metrics, own_folder, table

NAMES = np.array(["emu", "cat", "gnu", "dog", "asp"])


def make(counts=(60,) * 5, prior=1.5, spread=2.0, seed=0):
    rows = fakes.clusters([*counts], spread=spread, prior=prior, seed=seed)
    return list(rows.features.encoded), None if prior is None else rows.features.prior * 1.5, NAMES[rows.labels.numpy()]


def label_suggested(pile, truth, batches, size=5):
    for _ in range(batches):
        rows = pile.suggest(size)
        pile.label(rows, truth[rows])
    return pile


def test_names_alone_give_an_uncalibrated_model_and_the_pile_improves_on_it(caplog):
    features, prior, truth = make()
    pile = Pile(features, prior=prior, classes=NAMES)
    pile.classifier().save("saved")
    model = GPEnsembleClassifier.load("saved")
    assert_array_equal(model.predict(features, prior), NAMES[prior.argmax(1)])
    assert model.predict_set(features, prior).any(1).all()
    assert ("uncalibrated" in caplog.text, pile.calibrated, model.accuracy_interval_) == (True, False, (0, 1))
    assert np.mean(pile.predict() == truth) > model.score(features, truth, prior=prior) + 0.1
    assert_allclose(pile.predict_proba().sum(1), 1)
    assert_allclose(Pile(features, prior=prior / 100, classes=NAMES).predict_proba(), pile.predict_proba(), atol=1e-3)


@pytest.mark.parametrize("kept", [(60, 60, 60, 60, 60), (60, 60, 0, 0, 0), (180, 5, 5, 5, 5)])
@pytest.mark.parametrize("shots", [0, 1, 3])
def test_judging_together_loses_nothing_whatever_the_shares(kept, shots):
    gains = []
    for seed in range(3):
        features, prior, truth = make([n + 3 for n in kept], prior=2, seed=seed)
        rank = np.concatenate([np.arange(n + 3) for n in kept])
        used = (rank < shots) | (rank >= 3)
        features, prior, truth, known = [x[used] for x in features], prior[used], truth[used], rank[used] < shots
        pile = Pile(features, prior=prior, classes=NAMES)
        pile.label(np.flatnonzero(known), truth[known])
        alone = pile.classifier().predict(features, prior)
        gains.append(np.mean((pile.predict() == truth)[~known]) - np.mean((alone == truth)[~known]))
    assert np.mean(gains) > -0.01


def test_with_every_class_labelled_the_classifier_is_the_estimators():
    features, prior, truth = make()
    pile, rows = Pile(features, prior=prior, classes=NAMES), np.arange(0, 300, 20)
    pile.label(rows[::-1], truth[rows[::-1]])
    direct = GPEnsembleClassifier().fit([x[rows] for x in features], np.arange(5).repeat(3), prior[rows])
    assert_allclose(pile.classifier().predict_proba(features, prior), direct.predict_proba(features, prior), atol=1e-6)
    assert (pile.calibrated, [*pile.classifier().classes_]) == (True, [*NAMES])
    assert_array_equal(pile.predict_proba()[rows].max(1), 1)


@pytest.mark.parametrize("prior", [None, 0.0, 1.5])
def test_the_first_picks_are_varied_with_any_prior(prior):
    features, scores, truth = make(prior=prior, spread=1)
    rows = Pile(features, prior=scores, classes=None if prior is None else NAMES).suggest(6)
    assert set(truth[rows]) == set(NAMES)


def test_suggestions_beat_random_picks():
    gains = []
    for seed in range(6):
        features, _, truth = make(prior=None, seed=seed)
        picked, random = label_suggested(Pile(features, classes=NAMES), truth, 3), Pile(features, classes=NAMES)
        random.label(rows := np.random.default_rng(seed).choice(300, 15, replace=False), truth[rows])
        gains.append(picked.classifier().score(features, truth) - random.classifier().score(features, truth))
    assert np.mean(gains) > 0.03


def test_suggestions_are_new_rows_until_none_is_left():
    features, prior, truth = make([7] * 5)
    pile = Pile(features, prior=prior, classes=NAMES)
    pile.skip([0, 1])
    assert_array_equal(pile.suggest(4), pile.suggest(4))
    assert not {2, 3} & {*pile.suggest(31, pending=[2, 3])}
    label_suggested(pile, truth, 5, 7)
    assert (sorted(pile.labels), len(pile.suggest(3))) == ([*range(2, 35)], 0)
    pile.unlabel([1, 9])
    assert sorted(pile.suggest(5)) == [1, 9]


def test_a_label_adds_a_class_that_the_prior_has_no_column_for():
    features, prior, truth = make(spread=1)
    pile = Pile(features, prior=prior[:, :4], classes=NAMES[:4])
    pile.label(rows := np.arange(0, 300, 20), truth[rows])
    assert (pile.classes, pile.predict_proba().shape) == ([*NAMES], (300, 5))
    pile.classifier().save("saved")
    assert GPEnsembleClassifier.load("saved").score(features, truth, prior=prior[:, :4]) > 0.95


@pytest.mark.parametrize("seen", [1, 2, 4])
def test_a_class_may_have_a_name_and_no_image(seen):
    features, prior, truth = make(prior=3, spread=1)
    pile = Pile(features, prior=prior, classes=NAMES)
    pile.label(rows := np.arange(0, 60 * seen, 20), truth[rows])
    (model := pile.classifier()).save("saved")
    expected = model.predict_proba(features, prior)
    assert_allclose(GPEnsembleClassifier.load("saved").predict_proba(features, prior), expected, atol=1e-6)
    assert min(model.score(features, truth, prior=prior), np.mean(pile.predict() == truth)) > 0.85
    with pytest.raises(FewShotError, match="Label at least one image of each class"):
        model.predict_variance(features)


@pytest.mark.parametrize("picks", ["suggested", "the surest"])
def test_the_interval_holds_for_the_rest_and_narrows(picks):
    held, widths = [], []
    for seed in range(5):
        features, prior, truth = make(prior=0.5, spread=3.5, seed=seed)
        pile = Pile(features, prior=prior, classes=NAMES)
        for _ in range(4):
            low, high = pile.accuracy_interval()
            rest = np.setdiff1d(np.arange(300), [*pile.labels])
            held.append(low <= np.mean((pile.predict() == truth)[rest]) <= high)
            widths.append(high - low)
            sure = rest[np.argsort(-pile.predict_proba()[rest].max(1))[:15]]
            pile.label(rows := pile.suggest(20) if picks == "suggested" else [*sure, *pile.suggest(5)], truth[rows])
    assert np.mean(held) >= 0.8
    assert np.mean(widths[3::4]) < np.mean(widths[::4]) / 1.5


def test_it_says_when_labels_have_stopped_helping_and_which_look_wrong():
    features, _, truth = make(prior=None, spread=1)
    pile = label_suggested(Pile(features), truth, 2)
    assert not pile.stopped_helping()
    assert (label_suggested(pile, truth, 2, 20).stopped_helping(), pile.doubted()) == (True, [])
    row = next(iter(pile.labels))
    pile.label(row, next(name for name in NAMES if name != truth[row]))
    assert [found[:2] for found in pile.doubted()] == [(row, truth[row])]


@pytest.mark.parametrize("rows", [1, 2, 3, 12])
@pytest.mark.parametrize("kind", ["random", "constant", "copies"])
def test_tiny_and_degenerate_piles_give_finite_answers(rows, kind):
    x = {
        "random": torch.randn(rows, 6),
        "constant": torch.ones(rows, 6),
        "copies": torch.eye(6)[torch.arange(rows) % 2],
    }[kind]
    pile = Pile(x, classes=["a", "b"])
    for step in range(min(rows, 5) + 1):
        low, high = pile.accuracy_interval()
        assert 0 <= low <= high <= 1
        assert_allclose(pile.predict_proba().sum(1), 1)
        pile.label(pile.suggest(1), "ab"[step % 2])
    assert_allclose(pile.classifier().predict_proba(x).sum(1), 1)


def test_copies_are_independent():
    features, prior, truth = make()
    pile = label_suggested(Pile(features, prior=prior, classes=NAMES), truth, 1)
    for other in (pile.copy(), copy.deepcopy(pile), pickle.loads(pickle.dumps(pile))):
        assert_allclose(other.predict_proba(), pile.predict_proba())
        other.label(other.suggest(1), "new")
        assert (len(pile.labels), len(pile.classes)) == (5, 5)


def test_bad_input_is_explained_and_changes_nothing(monkeypatch):
    features, prior, _ = make()
    pile = Pile(features, prior=prior, classes=NAMES)
    for call, message in [
        (lambda: Pile(features, prior=prior, classes=NAMES[:3]), "one column for each class"),
        (lambda: Pile(features, classes=["a", "a"]), "twice"),
        (lambda: Pile(features, classes="ab"), "list of names"),
        (lambda: Pile(features).predict_proba(), "Name two or more"),
        (lambda: pile.label([300], ["cat"]), "no row 300"),
        (lambda: pile.label([-1], ["cat"]), "no row -1"),
        (lambda: pile.label([0.5], ["cat"]), "row numbers"),
        (lambda: pile.label([1, 2], ["cat"]), "2 rows, but 1 labels"),
        (lambda: pile.label([1], [3]), "mix strings and numbers"),
        (lambda: pile.label([1, 1], ["cat", "new"]), "two labels"),
    ]:
        with pytest.raises(FewShotError, match=message):
            call()
    assert (pile.labels, pile.classes) == ({}, [*NAMES])
    monkeypatch.setattr(state, "MOST_ROWS", 299)
    with pytest.raises(FewShotError, match="may have 299 images"):
        Pile(features)


TEMPLATES = ["a centered satellite photo of {}."]


def test_an_image_classifier_starts_from_names_and_grows_into_the_usual_one(clip_name, predict):
    new, own = fakes.make_swatches("new", 4, 20), fakes.make_swatches("own", 2)
    ImageClassifier(clip_name, templates=TEMPLATES).fit(classes=fakes.COLOURS).save("names")
    assert "uncalibrated" in predict("names", new, "--out", "a.csv").err
    clip, rows = load_encoder(clip_name), table("a.csv")
    images = clip.image_features(torch.stack([clip.preprocess(Image.open(row["path"])) for row in rows]))
    texts = unit(clip.text_features([TEMPLATES[0].format(name) for name in fakes.COLOURS]))
    assert [row["label"] for row in rows] == [[*fakes.COLOURS][n] for n in (images @ texts.mT).argmax(1)]
    assert {row["calibrated"] for row in rows} == {"false"}
    model = ImageClassifier.load("names").add({"red": own / "red", "blue": own / "blue"})
    assert sum(x.label in x.path for x in model.predict(new)) >= sum(row["label"] in row["path"] for row in rows)
    usual = ImageClassifier(clip_name, templates=TEMPLATES).fit(own)
    assert [x.confidence for x in model.add(own).predict(new)] == pytest.approx(
        [x.confidence for x in usual.predict(new)], abs=1e-4
    )
    assert usual.add(classes=["azure"]).classes == ["azure", *sorted(fakes.COLOURS)]
    assert np.mean([answer.label in answer.path for answer in usual.predict(new)]) > 0.7
    with pytest.raises(FewShotError, match="no folder"):
        usual.add("nowhere", classes=["pink"])
    assert len(usual.classes) == 5


def test_predict_judges_together_and_sorts_by_what_to_label(clip_name, predict, train):
    ImageClassifier(clip_name).fit(fakes.make_swatches("own", 1)).save("saved")
    (fakes.make_swatches("new", 10, 20) / "bad.png").write_bytes(b"")
    predict("saved", "new", "--out", "alone.csv")
    assert "transductive" in predict("saved", "new", "--together", "--out", "together.csv").err
    predict("saved", "new", "--sort", "suggest", "--out", "sorted.csv")
    alone, together, ordered = map(table, ("alone.csv", "together.csv", "sorted.csv"))
    assert [row["path"] for row in together] == [row["path"] for row in alone]
    assert [row["confidence"] for row in together] != [row["confidence"] for row in alone]
    assert sum(row["label"] in row["path"] for row in together) >= sum(row["label"] in row["path"] for row in alone)
    assert all(row["set"].startswith(row["label"]) for row in together)
    assert (sorted(ordered, key=str), ordered[-1]["path"]) == (sorted(alone, key=str), "new/bad.png")
    assert len({Path(row["path"]).parent for row in ordered[:4]}) > 1
    train(*CDKT, "--output_dir", "meta")
    assert "Only the GP ensemble" in predict("meta", "new", "--support", "own", "--together", fails=True).err


def test_a_benchmark_is_transductive_only_when_asked_and_every_table_says_so(train, clip_name):
    np.savez("features.npz", **fakes.feature_arrays())
    arguments, overlay = (
        ["-c", "gp_features.yaml", "--data.path", "features.npz"],
        "methods/gp_ensemble_transductive.yaml",
    )
    train(*arguments, "--output_dir", "runs/alone")
    assert "transductive" in train(*arguments, "-c", overlay, "--output_dir", "runs/together").out
    assert metrics("runs/together")["nll"] != metrics("runs/alone")["nll"]
    report.main(["runs"])
    for name in ("results", "by_shots"):
        assert sorted("transductive" in row["method"] for row in table(f"report/{name}.csv")) == [False, True]
    train(*own_folder(clip_name, fakes.make_swatches("own", 4)), "-c", overlay, "--output_dir", "folds")
    assert metrics("folds")["accuracy"] > 0.8


def test_a_pile_and_its_classifier_know_which_middle_layers_are_clips():
    rows = fakes.clusters([10] * 6, widths=(24, 24))
    final, middle = rows.features.encoded
    features = [1 + 0.1 * final, middle]
    first_of_each = np.unique(rows.labels.numpy(), return_index=True)[1]
    of_clip, of_another = (Pile(features, middle_layers=[1], text_encoders=places) for places in ([0, 1], [0]))
    for pile in (of_clip, of_another):
        pile.label(first_of_each, range(6))
    assert not np.allclose(of_clip.predict_proba(), of_another.predict_proba(), atol=1e-3)
    surer, less_sure = (pile.classifier().predict_proba(features).max(1) for pile in (of_clip, of_another))
    assert surer.mean() > less_sure.mean()
