"""Views of the training images, and encoders that a model does without, from images to answers."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from fewshot_gp import ImageClassifier, embed
from fewshot_gp.api.pile_images import PileOfImages
from fewshot_gp.features.encoding import CachedEncoder
from fewshot_gp.features.extractor import FeatureExtractor
from fewshot_gp.images.augmentations import AUGMENTATIONS
from fewshot_gp.saved import SavedModel
from tests import fakes
from tests.commands import metrics, table

STRIPES = ("across", "down")


@pytest.fixture
def encoded(monkeypatch):
    """The names of the encoders, once for each image that goes through them."""
    names, run = [], CachedEncoder.run

    def counting(self, pixels, *others, **keywords):
        names.extend([self.name] * len(pixels))
        return run(self, pixels, *others, **keywords)

    monkeypatch.setattr(CachedEncoder, "run", counting)
    return names


def make_stripes(folder, count, first=0):
    """Two classes that differ only by a quarter turn. The tiny CLIP knows only colours, and cannot tell them apart."""
    for number in range(first, first + count):
        for turns, name in enumerate(STRIPES):
            random = np.random.default_rng([turns, number])
            wave = 60 * np.sin(np.arange(28) * np.pi / 7)[:, None, None]
            pixels = random.uniform(90, 160, 3) + wave + random.normal(0, 25, (28, 28, 3))
            image = Image.fromarray(np.rot90(pixels, turns).clip(0, 255).astype(np.uint8))
            fakes.save(image, Path(folder, name, f"{number}.png"))
    return Path(folder)


def confidences(model, images):
    return [answer.confidence for answer in model.predict(images)]


@pytest.mark.parametrize("size", [(1, 1), (1, 9), (40, 3), (30, 30)])
def test_every_image_has_every_view(size):
    for view in AUGMENTATIONS:
        altered = view.apply(Image.new("RGB", size, "red"))
        assert altered.getcolors() == [(altered.width * altered.height, (255, 0, 0))]


def test_only_training_images_have_views_and_only_outside_clip(dino, clip_name, encoded):
    model = ImageClassifier([clip_name, dino]).fit(fakes.make_swatches("photos", 2))
    assert (encoded.count(clip_name), encoded.count(dino)) == (8, 32)
    encoded.clear()
    model.predict(fakes.make_swatches("new", 1, 50))
    assert encoded.count(dino) == 4
    encoded.clear()
    ImageClassifier([clip_name, dino]).fit("photos")
    assert not encoded


def test_clip_has_views_if_there_is_no_other_encoder(clip_name, encoded):
    ImageClassifier([clip_name, f"layers:{clip_name}"]).fit(fakes.make_swatches("photos", 2))
    assert (encoded.count(clip_name), encoded.count(f"layers:{clip_name}")) == (32, 32)


@pytest.mark.parametrize("method", [["--model.recipe", "paper"], ["--method", "linear_probe"]])
def test_other_methods_do_not_pay_for_views(method, dino, train, encoded):
    train("-c", "gp_folder.yaml", "--data.path", fakes.make_swatches("photos", 2), "--data.encoders", [dino], *method)
    assert len(encoded) == 8


@pytest.mark.parametrize("shots", [1, 2, 8])
def test_classes_that_differ_by_a_turn_are_not_turned(shots, dino, monkeypatch):
    def mistakes(model):
        return sum(answer.label not in answer.path for answer in model.predict(new))

    photos, new = make_stripes("photos", shots), make_stripes("new", 10, 50)
    model = ImageClassifier(dino).fit(photos)
    assert set(model.model.saved.predictor.selection.views) <= {0}
    monkeypatch.setattr(FeatureExtractor, "views", lambda *_: None)
    assert mistakes(model) <= mistakes(ImageClassifier(dino).fit(photos))
    assert mistakes(model) == 0 or shots == 1  # From one noisy image, a model without views makes mistakes too.


def test_every_way_to_fit_gives_the_same_model(dino, train):
    photos, new = fakes.make_swatches("photos", 4), fakes.make_swatches("new", 3, 50)
    fresh = ImageClassifier(dino, precision="float32").fit(photos)
    assert fresh.model.saved.predictor.selection.views
    expected = pytest.approx(confidences(fresh, new), abs=5e-3)

    ImageClassifier(dino, precision="float32").fit(fakes.make_swatches("half", 2)).save("model")
    shutil.rmtree("half")
    assert confidences(ImageClassifier.load("model").add(fakes.make_swatches("rest", 2, 2)), new) == expected

    keys = ["--data.path", photos, "--data.encoders", [dino], "--data.precision", "float32", "--data.test_path", new]
    train("-c", "gp_folder.yaml", *keys, "--output_dir", "run")
    assert confidences(ImageClassifier.load("run"), new) == expected

    embed.main([str(photos), "--test_path", str(new), "--out", "f.npz", "--encoders", dino, "--precision", "float32"])
    train("-c", "gp_features.yaml", "--data.path", "f.npz", "--output_dir", "file")
    assert metrics("file")["nll"] == pytest.approx(metrics("run")["nll"], abs=5e-3)

    images = PileOfImages(sorted(photos.glob("*/*")), encoders=[dino], precision="float32")
    labels = {row: path.parent.name for row, path in enumerate(images.paths)}
    images.model(fresh.classes, labels).save("from_pile")
    assert confidences(ImageClassifier.load("from_pile"), new) == expected


def test_a_pile_encodes_the_views_of_each_labelled_image_once(dino, encoded, caplog):
    images = PileOfImages(sorted(fakes.make_swatches("photos", 3).glob("*/*")), encoders=[dino])
    pile = images.pile(sorted(fakes.COLOURS))
    encoded.clear()
    for row in (0, 3, 6):
        pile.label(row, images.paths[row].parent.name)
        pile.predict()
    assert len(encoded) == 3 * len(AUGMENTATIONS)
    images.paths[9].unlink()
    pile.label(9, images.paths[9].parent.name)
    assert pile.predict()[9] == images.paths[9].parent.name
    assert "does without views" in caplog.text


def test_a_model_without_views_takes_more_images_without_them(dino, train, encoded):
    keys = ["--data.path", fakes.make_swatches("photos", 2), "--data.encoders", [dino], "--model.recipe", "default"]
    train("-c", "gp_folder.yaml", *keys, "--output_dir", "run")
    description, tensors = SavedModel.load("run").to_parts()
    del description["settings"]["selection"]
    SavedModel.from_parts(description, {key: x for key, x in tensors.items() if ".views." not in key}).save("old")
    encoded.clear()
    model = ImageClassifier.load("old").add(fakes.make_swatches("more", 1, 9))
    assert len(encoded) == 4
    assert len(model.examples) == 12


@pytest.fixture
def pruned(dino, clip_name):
    model = ImageClassifier([clip_name, dino], precision="float32").fit(make_stripes("photos", 8))
    assert model.model.saved.used_encoders == [1]
    model.save("model")
    return model


def test_an_unneeded_encoder_is_neither_loaded_nor_run(pruned, dino, encoded, predict, monkeypatch):
    new = make_stripes("new", 6, 50)
    expected = confidences(pruned, new)
    assert set(encoded) == {dino}
    for loader in ("load", "load_image_tower"):
        monkeypatch.setattr(f"fewshot_gp.encoders.from_open_clip.{loader}", None)
    loaded = ImageClassifier.load("model", cache_dir="empty")
    assert confidences(loaded, new) == pytest.approx(expected)
    assert all(answer.label in answer.path for answer in loaded.predict(new, together=True))
    assert list(loaded.explain(new / "down/50.png").encoders) == [dino]
    predict("model", new, "--out", "answers.csv")
    assert [float(row["confidence"]) for row in table("answers.csv")] == pytest.approx(expected, abs=1e-3)
    loaded.save("again")
    assert ImageClassifier.load("again").encoders == pruned.encoders


@pytest.mark.parametrize("added", [{"images": "more"}, {"classes": ["red"]}])
def test_adding_to_a_pruned_model_gives_what_a_fresh_fit_would(added, pruned):
    new = fakes.make_swatches("new", 2, 50)
    fakes.make_swatches("more", 8)
    shutil.copytree("photos", "all")
    if "images" in added:
        shutil.copytree("more", "all", dirs_exist_ok=True)
    fresh = ImageClassifier(pruned.encoders, precision="float32").fit("all", classes=added.get("classes", ()))
    shutil.rmtree("photos")
    model = ImageClassifier.load("model").add(**added)
    assert model.model.saved.used_encoders == fresh.model.saved.used_encoders
    assert confidences(model, new) == pytest.approx(confidences(fresh, new), abs=5e-3)


@pytest.mark.slow
def test_an_export_leaves_out_an_unneeded_encoder(pruned):
    assert pruned.export("model.onnx").difference < 0.01
    assert b"visual" not in Path("model.onnx").read_bytes()
