"""Class shares from Python and from the count command, and predicting with shares that are known."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest

from fewshot_gp import GPEnsembleClassifier, ImageClassifier, Pile
from fewshot_gp.cli import main
from fewshot_gp.errors import FewShotError
from tests import fakes


def rows(counts, seed):
    labels = np.repeat(range(len(counts)), counts)
    return 1 + 2 * np.eye(8)[labels] + np.random.default_rng(seed).normal(size=(len(labels), 8)), labels


@pytest.fixture
def model(clip_name):
    model = ImageClassifier(clip_name).fit(fakes.make_swatches("photos", 4))
    model.save("model")
    for colour, count in zip(model.classes, (24, 3, 2, 1), strict=True):
        for number in range(count):
            fakes.save(fakes.swatch(colour, 100 + number), Path(f"field/{colour}{number}.png"))
    return model


@pytest.mark.parametrize("shots", [[1, 1], [3, 2, 1], [30, 2, 2]])
def test_the_intervals_hold_the_truth_with_few_images(shots):
    new, labels = rows([160, 20, 20][: len(shots)], 1)
    found = GPEnsembleClassifier().fit(*rows(shots, 0)).estimate_shares(new)
    truth = np.bincount(labels) / len(labels)
    assert np.mean((found.low <= truth) & (truth <= found.high)) > 0.6


def test_known_shares_raise_the_accuracy_and_shrink_the_sets_also_after_saving():
    GPEnsembleClassifier().fit(*rows([20, 20, 20], 0)).save("model")
    model = GPEnsembleClassifier.load("model")
    new, labels = rows([450, 25, 25], 1)
    assert np.mean(model.predict(new, shares={0: 0.9}) == labels) > np.mean(model.predict(new) == labels) + 0.05
    sets = model.predict_set(new, shares=[90, 5, 5])
    assert sets.sum() < model.predict_set(new).sum()
    assert sets[range(500), labels].mean() > 0.88


@pytest.mark.parametrize(
    ("shares", "cause"),
    [([1, 1], "3 classes, but 2"), ({7: 0.5}, "none of the model's"), ({0: 80}, "more than 1"), ([0, 0, 0], "all 0")],
)
def test_impossible_shares_are_refused(shares, cause):
    features, labels = rows([2, 2, 2], 0)
    with pytest.raises(FewShotError, match=cause):
        GPEnsembleClassifier().fit(features, labels).predict(features, shares=shares)


def test_a_pile_counts_its_labelled_rows_exactly():
    features, labels = rows([60, 15, 5], 0)
    pile = Pile(features, classes=[0, 1, 2])
    pile.label([0, 1, 60, 61, 75, 76], [0, 0, 1, 1, 2, 2])
    found = pile.estimate_shares()
    assert (found.low >= 2 / 80).all()
    assert found.low[0] <= 0.75 <= found.high[0]
    pile.label(range(80), labels)
    found = pile.estimate_shares()
    np.testing.assert_allclose([found.low, found.high], [np.bincount(labels) / 80] * 2)


def test_the_command_writes_what_python_gives_in_every_format(model, capsys):
    found = model.estimate_shares("field")
    assert found.low[0] <= 0.8 <= found.high[0]
    for _ in range(2):
        for name in ("shares.csv", "shares.xlsx", "shares.jsonl", "shares.html"):
            main(["count", "model", "field", "photos", "--out", name])
    written = [json.loads(line) for line in Path("shares.jsonl").read_text().splitlines()]
    assert [row["path"] for row in written] == ["field"] * 4 + ["photos"] * 4
    assert [row["share"] for row in written[:4]] == pytest.approx(found.shares, abs=1e-4)
    main(["count", "model", "field"])
    assert f"{found.shares[0]:.1%}" in capsys.readouterr().out


def test_a_drawn_sample_narrows_the_intervals_once_it_is_labelled(model):
    main(["count", "model", "field", "--draw", "sample.csv", "--sample", "25"])
    paths = [row["path"] for row in csv.DictReader(Path("sample.csv").read_text("utf-8-sig").splitlines())]
    assert len(set(paths)) == 25
    lines = [f"{path},{Path(path).stem.rstrip('0123456789')}" for path in paths[:20]] + [f"{x}," for x in paths[20:]]
    Path("sample.csv").write_text("\n".join(["path,label", *lines]))
    before, after = model.estimate_shares("field"), model.estimate_shares("field", "sample.csv")
    assert after.labelled == 20
    assert (after.high - after.low).sum() < (before.high - before.low).sum()


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["feild"], "no folder feild"),
        (["field", "--width", "10"], "fraction"),
        (["field", "--draw", "mine.csv"], "new .csv"),
        (["field", "--out", "mine.csv"], "mine.csv"),
        (["field", "--labels", "mine.csv"], "None of the labelled images"),
    ],
)
def test_the_command_names_a_mistake_and_leaves_files_alone(model, capsys, words, cause):
    text = f"path,label\nphotos/{model.classes[0]}/0.png,{model.classes[0]}\n"
    Path("mine.csv").write_text(text)
    with pytest.raises(SystemExit):
        main(["count", "model", *words])
    assert cause in capsys.readouterr().err
    assert Path("mine.csv").read_text() == text


def test_predict_takes_shares_as_fractions_or_percentages(model, predict):
    name = model.classes[0]
    expected = [answer.confidence for answer in model.predict("field", shares={name: 0.8})]
    assert expected != [answer.confidence for answer in model.predict("field")]
    for share in ("0.8", "80%"):
        lines = predict("model", "field", "--format", "jsonl", "--shares", f"{name}={share}").out.splitlines()
        assert [json.loads(line)["confidence"] for line in lines] == pytest.approx(expected, abs=1e-4)
