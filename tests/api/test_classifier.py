"""The Python face."""

import json
import logging
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from fewshot_gp import GPEnsembleClassifier, ImageClassifier
from fewshot_gp.errors import FewShotError
from fewshot_gp.features.encoding import CachedEncoder
from fewshot_gp.images.reading import ImageFormat
from fewshot_gp.models.cdkt.predictor import CDKTPredictor
from fewshot_gp.models.ensemble.tuner import EnsembleTuner
from fewshot_gp.records import Tasks
from tests import fakes
from tests.commands import CDKT, own_folder


def opinions(model, images="new"):
    return [p for answer in model.predict(images, top=9) for _, p in sorted(answer.top.items())]


@pytest.fixture
def model(clip_name):
    fakes.make_swatches("new", 3, 20)
    return ImageClassifier(clip_name).fit(fakes.make_swatches("own"))


def test_python_and_the_command_fit_the_same_model(model, train, clip_name):
    train(*own_folder(clip_name, "own"), "--output_dir", "run", "--trainer.accelerator", "cpu")
    assert opinions(ImageClassifier.load("run")) == pytest.approx(opinions(model), abs=1e-4)
    answers = model.predict("new")
    assert sum(answer.label == Path(answer.path).parent.name for answer in answers) >= 10
    assert all(x.set[0] == x.label == next(iter(x.top)) and 0 <= x.uncertainty <= 1 for x in answers)


def test_an_image_may_be_in_memory_and_a_training_image_weighs_most_for_itself(model):
    # The training file's features are cached from a batch of another size, which rounds differently.
    Image.open("own/red/1.png").save("same.bmp")
    by_path, in_memory = model.predict(["same.bmp", Image.open("own/red/1.png").convert("RGBA")])
    assert (in_memory.path, in_memory.top) == (None, pytest.approx(by_path.top))
    assert by_path.examples[0] == "own/red/1.png"


def test_adding_equals_fitting_all_at_once_and_needs_no_old_image(model, clip_name, monkeypatch):
    ImageClassifier(clip_name).fit(fakes.make_swatches("first", 3, colours=["red", "yellow"])).save("saved")
    for folder in ("first", "default-cache"):
        shutil.rmtree(folder)
    encoded, encode = [], CachedEncoder._encode
    monkeypatch.setattr(CachedEncoder, "_encode", lambda self, x, *more: encoded.extend(x) or encode(self, x, *more))
    grown = ImageClassifier.load(Path("saved").rename("moved"))
    grown.add({"RED": "own/red", "blue": sorted(Path("own/blue").iterdir())}).add("own")
    assert len(encoded) == 14 * 4 + 2  # The new images with three views each, and a prompt for each new class.
    assert (grown.classes, opinions(grown)) == (model.classes, pytest.approx(opinions(model), abs=1e-4))
    assert [name.replace("first", "own") for name in grown.add("own").examples] == model.examples


def test_a_failed_addition_changes_nothing(model):
    before = model.predict("new")
    Path("bad.png").touch()
    for images, message in [
        ({"pink": ["own/red/0.png", "bad.png"]}, "bad.png"),
        ({"pink": []}, "pink"),
        (3, "mapping"),
    ]:
        with pytest.raises(FewShotError, match=message):
            model.add(images)
    assert model.predict("new") == before


def test_a_class_added_to_a_model_of_sentences_needs_its_own(clip_name):
    Path("sentences.json").write_text(json.dumps({colour: [colour] for colour in fakes.COLOURS}))
    fakes.make_swatches("own")
    model = ImageClassifier(clip_name).fit({"red": "own/red", "blue": "own/blue"}, "sentences.json")
    with pytest.raises(FewShotError, match="sentences"):
        model.add("own")
    assert model.add("own", "sentences.json").classes == sorted(fakes.COLOURS)


def test_a_model_finds_its_moved_encoder_and_refuses_other_weights(tiny_clip):
    folder = shutil.copytree(tiny_clip, Path("clip"))
    model = ImageClassifier("open_clip:local-dir:clip").fit(fakes.make_swatches("new"))
    model.save("saved")
    file = folder.rename("moved") / "open_clip_model.safetensors"
    with pytest.raises(FewShotError, match="--encoders"):
        ImageClassifier.load("saved")
    assert opinions(ImageClassifier.load("saved", "open_clip:local-dir:moved")) == opinions(model)
    save_file({key: x + (key == "visual.proj") for key, x in load_file(file).items()}, file)
    with pytest.raises(FewShotError, match=r"local-dir:clip.*local-dir:moved are not those"):
        ImageClassifier.load("saved", "open_clip:local-dir:moved")


def test_what_cannot_read_images_says_so():
    GPEnsembleClassifier().fit(torch.randn(6, 4), [0, 1] * 3).save("saved")
    with pytest.raises(FewShotError, match="fitted on features"):
        ImageClassifier.load("saved")
    with pytest.raises(FewShotError, match="Call fit"):
        ImageClassifier().predict("a.png")
    with pytest.raises(FewShotError, match="device"):
        ImageClassifier(device="mps")


def test_influence_is_the_dense_solve():
    predictor, new = EnsembleTuner(fakes.clusters([4] * 3), 3).fit(), fakes.clusters([2] * 3, seed=1).features
    noisy = predictor.kernel(predictor.geometry.rows) + predictor.hyper.noise * torch.eye(12)
    assert_close(predictor.influence(new), predictor.kernel(predictor.embed(new)) @ noisy.inverse())


@pytest.mark.parametrize("kernel", ["cosine", "rbf", "linear"])
def test_a_support_set_solved_once_predicts_as_an_episode_does(kernel):
    predictor = CDKTPredictor("conv4", ImageFormat(16), 0.2, -2.0, 10, 32, kernel, balance_classes=True)
    tasks = Tasks(torch.randn(1, 5, 8), torch.tensor([[0, 0, 1, 2, 2]]), torch.randn(1, 7, 8), 3)
    assert_close(predictor.given(tasks)(tasks.query), predictor.raw_outputs(tasks), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("method", ["cdkt", "protonet"])
@pytest.mark.slow
def test_an_episodic_model_calibrates_for_its_support_set_or_says_that_it_cannot(method, train, data_root, caplog):
    train(*CDKT, "--method", method, "--trainer.max_steps", 30, "--output_dir", "run")
    model, birds = ImageClassifier.load("run"), sorted((data_root / "CUB_200_2011/images").iterdir())
    caplog.set_level(logging.INFO, "fewshot_gp")
    cases = [(5, 1, None), (3, 1, "validation classes"), (6, 4, "the support set"), (12, 1, "uncalibrated")]
    for ways, shots, message in cases:
        caplog.clear()
        model.fit({bird.name: [bird / f"{n}.jpg" for n in range(shots)] for bird in birds[:ways]})
        answers = model.predict([bird / f"{n}.jpg" for bird in birds[:ways] for n in range(10, 14)])
        assert sum(x.label == Path(x.path).parent.name for x in answers) > 0.7 * len(answers)
        assert {x.calibrated for x in answers} == {message != "uncalibrated"}
        assert message in caplog.text if message else not caplog.text
    whole = opinions(model.fit({bird.name: bird for bird in birds[:3]}), birds[3])
    model.fit({bird.name: bird for bird in birds[1:3]}).add({birds[0].name: birds[0]})
    assert opinions(model, birds[3]) == pytest.approx(whole, abs=1e-3)
