"""Prediction through the feature cache."""

import json
from pathlib import Path

import pytest
import torch

from fewshot_gp import ImageClassifier
from fewshot_gp.encoders import from_open_clip
from fewshot_gp.errors import FewShotError
from tests import fakes
from tests.commands import snapshot


@pytest.fixture
def loads(clip_name, monkeypatch):
    """Saves a model, and then lists the loaders that are called."""
    fakes.make_swatches("new", 5, 20)
    ImageClassifier(clip_name, cache_dir="fitting").fit(fakes.make_swatches("own", 2)).save("saved")
    calls = []
    for name in ("load", "load_image_tower"):
        real = getattr(from_open_clip, name)
        monkeypatch.setattr(from_open_clip, name, lambda x, name=name, real=real: calls.append(name) or real(x))
    return calls


def test_a_second_pass_loads_no_network_and_a_first_no_text_tower(loads, predict):
    first = predict("saved", "new", "--format", "csv").out
    assert loads == ["load_image_tower"]
    assert (predict("saved", "new", "--format", "csv").out, len(loads)) == (first, 1)
    fakes.swatch("blue", 0).save("new/red/20.png")
    assert ("new/red/20.png,blue" in predict("saved", "new", "--format", "csv").out, len(loads)) == (True, 2)


def test_cached_answers_are_those_without_the_cache(loads):
    model = ImageClassifier.load("saved", cache_dir="cache", batch_size=3)
    plain = model.predict("new", cache=False)
    assert not Path("cache").exists()
    model.predict(sorted(Path("new").rglob("*.png"))[1::3])
    for _ in range(2):
        answers = model.predict("new")
        assert [(x.path, x.label) for x in answers] == [(x.path, x.label) for x in plain]
        assert [x.confidence for x in answers] == pytest.approx([x.confidence for x in plain], abs=1e-4)


def test_single_images_leave_no_files(loads):
    ImageClassifier.load("saved", cache_dir="cache").predict("new/red/20.png")
    assert not snapshot("cache")


def test_a_cache_that_cannot_be_written_costs_a_warning_alone(loads, predict):
    Path("file").touch()
    printed = predict("saved", "new", "--cache_dir", "file/cache", "--format", "csv")
    assert (printed.out.count("\n"), printed.err.count("cannot be kept")) == (21, 1)


@pytest.mark.parametrize("content", ["{", json.dumps({"format_version": 1, "fingerprint": "0" * 64, "side": 32})])
def test_a_wrong_note_about_an_encoder_is_made_good(content, loads, predict):
    first = predict("saved", "new", "--cache_dir", "cache").out
    (note,) = Path("cache/encoders-v1").iterdir()
    right = note.read_text()
    note.write_text(content)
    assert (predict("saved", "new", "--cache_dir", "cache").out, note.read_text()) == (first, right)


def test_other_weights_are_refused_when_they_are_first_needed(loads):
    file = Path("saved/model.json")
    content = json.loads(file.read_text())
    content["encoders"][0]["weights_sha256"] = "0" * 64
    file.write_text(json.dumps(content))
    model = ImageClassifier.load("saved", lazy=True)
    assert not loads
    with pytest.raises(FewShotError, match="weights"):
        model.predict("new")


def test_a_model_that_names_no_encoding_is_answered_exactly_on_any_machine(clip_name, monkeypatch):
    for colour in fakes.COLOURS:
        for number in range(3):
            fakes.save(fakes.swatch(colour, number).resize((600, 600)), Path(f"own/{colour}/{number}.jpg"))
    new = fakes.save(fakes.picture(0, 0).resize((600, 600)), Path("new.jpg"))
    model = ImageClassifier(clip_name, precision="float32", reduce_jpegs=False).fit("own")
    model.save("saved")
    content = json.loads(Path("saved/model.json").read_text())
    del content["encoding"]
    Path("saved/model.json").write_text(json.dumps(content))
    monkeypatch.setenv("FEWSHOT_GP_PRECISION", "bfloat16")
    assert ImageClassifier.load("saved").predict(new) == model.predict(new)
    assert ImageClassifier.load("saved", reduce_jpegs=True).predict(new) != model.predict(new)


def test_a_loaded_model_takes_its_text_tower_only_for_a_new_class(loads):
    model = ImageClassifier.load("saved")
    assert loads == ["load_image_tower"]
    model.add({"plain": fakes.save(fakes.picture(0, 0), Path("plain.png"))})
    assert (loads[1:], len(model.classes)) == (["load"], 5)
    assert torch.tensor([x.label in x.path for x in model.predict("new")]).float().mean() > 0.7
