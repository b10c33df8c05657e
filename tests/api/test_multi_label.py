"""Several labels an image, from Python and through every command."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest

from fewshot_gp import ImageClassifier
from fewshot_gp.cli import main
from fewshot_gp.errors import FewShotError
from tests import fakes


@pytest.fixture
def encoders(clip_name, dino):
    return [clip_name, dino, f"grid:{dino}"]


@pytest.fixture
def known():
    return fakes.make_spotted("leaves/labels.csv")


@pytest.fixture
def new():
    return fakes.make_spotted("new/labels.csv", 16, 100)


@pytest.fixture
def model(encoders, known):
    return ImageClassifier(encoders, multi_label=True).fit(list(known), list(known.values()))


def probabilities(answers):
    return np.array([list(answer.probabilities.values()) for answer in answers])


def test_it_finds_every_combination_and_answers_alike_after_saving(model, new):
    Path("broken.png").write_text("no image")
    *answers, broken = model.predict([*new, "broken.png"])
    assert np.mean([sorted(x.labels) == own for x, own in zip(answers, new.values(), strict=True)]) > 0.85
    assert broken.error
    assert all(x.labels == [] for x in answers if max(x.probabilities.values()) < min(model.thresholds.values()))
    model.save("model")
    np.testing.assert_allclose(
        probabilities(ImageClassifier.load("model").predict(new)), probabilities(answers), atol=1e-5
    )
    assert "needs a look" in model.predict([fakes.part(0)])._repr_html_()


def test_adding_gives_what_one_fit_would_and_a_correction_replaces_the_old_labels(model, encoders, known, new):
    paths, labels = list(known), list(known.values())
    ImageClassifier(encoders, multi_label=True).fit(paths[:4], [["green"], *labels[1:4]]).save("first")
    added = ImageClassifier.load("first").add([paths[0], *paths[4:]], [labels[0], *labels[4:]])
    assert added.classes == model.classes
    np.testing.assert_allclose(probabilities(added.predict(new)), probabilities(model.predict(new)), atol=1e-3)


def test_a_label_can_be_added_by_its_name(model):
    model.add(classes=["yellow"])
    yellow, blue = model.predict([fakes.swatch(colour, 0) for colour in ("yellow", "blue")])
    assert yellow.probabilities["yellow"] > blue.probabilities["yellow"]
    assert not yellow.calibrated


def test_an_explanation_adds_up_to_the_log_odds(model, new):
    image = next(path for path, own in new.items() if own == ["red"])
    found = model.explain(image)
    assert (found.label, found.examples[0].label) == ("red", "red")
    assert found.prior + sum(x.weight for x in found.examples) == pytest.approx(found.mean, abs=1e-3)
    assert 1 / (1 + np.exp(-found.mean)) == pytest.approx(model.predict(image)[0].probabilities["red"], abs=1e-3)
    assert "Weigh for red" in found._repr_html_()


def test_the_onnx_file_gives_the_same_labels(model, new):
    found = model.export("model.onnx", images=list(new))
    assert found.same_label == 1
    assert found.difference < 0.01


@pytest.mark.parametrize(
    ("labels", "cause"),
    [(["red", "blue"], "a list of labels"), ([[], []], "No image has any"), ([["red"], ["red"]], "known to lack")],
)
def test_labels_that_teach_nothing_are_refused(clip_name, known, labels, cause):
    with pytest.raises(FewShotError, match=cause):
        ImageClassifier(clip_name, multi_label=True).fit(list(known)[:2], labels)


def test_what_needs_one_class_an_image_says_so(model, clip_name, known):
    with pytest.raises(FewShotError, match="multi_label=True"):
        ImageClassifier(clip_name).fit(list(known), list(known.values()))
    with pytest.raises(FewShotError, match="one class"):
        model.estimate_shares("leaves")


def test_train_predict_correct_and_evaluate(train, refused, predict, model, encoders, new):
    keys = ["--config", "gp_folder.yaml", "--data.path", "leaves/labels.csv", "--data.encoders", json.dumps(encoders)]
    assert "--data.multi_label true" in refused(*keys)
    train(*keys, "--data.multi_label", "true", "--output_dir", "run", "--report", "true")
    assert json.loads(Path("run/metrics.json").read_text())["held_out_mean_average_precision"] > 0.9
    assert "There are no test images" in Path("run/report.html").read_text()

    for name in ("answers.csv", "answers.html", "answers.xlsx", "answers.csv"):
        predict("run", *new, "--out", name)
    rows = list(csv.DictReader(Path("answers.csv").read_text("utf-8-sig").splitlines()))
    written = [[float(row[f"probability of {name}"]) for name in model.classes] for row in rows]
    np.testing.assert_allclose(written, probabilities(model.predict(new)), atol=1e-3)
    with pytest.raises(FewShotError, match="own guesses"):
        model.add("answers.csv")
    rows[0]["labels"] = "red, yellow"
    rows[1]["checked"] = "x"
    with Path("answers.csv").open("w", newline="") as file:
        csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    assert len(model.add("answers.csv").examples) == 26
    assert model.classes == ["blue", "green", "red", "yellow"]

    main(["evaluate", "run", "new/labels.csv", "--out", "tested"])
    metrics = json.loads(Path("tested/metrics.json").read_text())
    assert min(metrics["mean_average_precision"], metrics["label/red/recall"]) > 0.85
    assert "from the test images" in Path("tested/report.html").read_text()


def test_the_key_may_be_false(train, clip_name):
    keys = ["--config", "gp_folder.yaml", "--data.encoders", f"[{clip_name}]", "--data.multi_label", "false"]
    assert "gp_ensemble on" in train(*keys, "--data.path", fakes.make_swatches("photos", 2)).out
