"""The page starts from a saved model, whose images count beside the pile's own labels."""

from pathlib import Path

import pytest

from fewshot_gp import ImageClassifier
from fewshot_gp.api.starting import StartingModel
from tests import fakes
from tests.commands import wait_until


@pytest.fixture
def page(server, dino):
    ImageClassifier(dino).fit(fakes.make_swatches("earlier", 4, 50)).save("model")
    start = StartingModel.load(Path("model"))
    server.settings = {"start": start}
    return server.start(*start.train.classes)


def test_it_knows_the_classes_without_a_label_and_counts_only_the_pile(page):
    fit = page.session.fitter.newest(None)
    guesses = [fit.inputs.classes[column] for column in fit.probabilities.argmax(1)]
    assert sum(path.parent.name == guess for path, guess in zip(fit.inputs.images.paths, guesses, strict=True)) > 32
    wait_until(lambda: page.status()["shares"])
    assert page.session.fitter.estimate.shares.images == 40
    assert page.status()["calibrated"]
    assert page.review("doubted") == []


def test_its_saved_model_has_the_old_images_under_their_present_names(page):
    page.give("red/0.png", "red")
    page.post("rename-class", old="red", name="crimson")
    page.post("merge-class", old="yellow", into=None)
    page.post("save", kind="model")
    model = ImageClassifier.load("out/model")
    assert (model.classes, len(model.examples)) == (["blue", "crimson", "green"], 13)
