"""A saved model loads the hub revision that it was fitted with. The hub here is a cache folder, used offline."""

import json
import shutil
from pathlib import Path

import open_clip
import pytest

from fewshot_gp import ImageClassifier, evaluate
from fewshot_gp.encoders.registry import load_encoder, revisions_of
from fewshot_gp.errors import FewShotError
from fewshot_gp.saved import SavedModel
from tests import fakes
from tests.commands import CDKT
from tests.encoders.tiny import CLIP_CONFIG, WRITERS

FIRST, SECOND = "1" * 40, "2" * 40
REPOSITORY = "timm/test_resnet.r160_in1k"  # The one that timm's registry names for its tiny ResNet.
NAME = f"hf:{REPOSITORY}"


@pytest.fixture
def upload(tmp_path, monkeypatch):
    """Returns a function that makes new random weights the repository's newest revision, and returns its folder."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    repository = tmp_path / "hub" / f"models--{REPOSITORY.replace('/', '--')}"
    (repository / "refs").mkdir(parents=True)

    def call(revision, library="hf"):
        (repository / "refs/main").write_text(revision)
        return WRITERS[library](repository / "snapshots" / revision).parent

    return call


@pytest.fixture
def tagged(monkeypatch):
    """Registers `open_clip:Tagged:tag`, which has its own preprocessing."""
    monkeypatch.setitem(open_clip.factory._MODEL_CONFIGS, "Tagged", CLIP_CONFIG)
    tag = {"hf_hub": f"{REPOSITORY}/", "mean": (0.5,) * 3, "interpolation": "bilinear", "resize_mode": "squash"}
    monkeypatch.setitem(open_clip.pretrained._PRETRAINED, "Tagged", {"tag": tag})


def fit():
    model = ImageClassifier([NAME, f"layers:{NAME}"]).fit(fakes.make_swatches("photos", 2))
    model.save("model")
    return model


def revisions(folder):
    return [encoder.revision for encoder in SavedModel.load(folder).encoders]


@pytest.mark.parametrize(
    "name",
    [
        NAME,
        "timm:test_resnet.r160_in1k",
        f"timm:hf-hub:{REPOSITORY}",
        "open_clip:Tagged:tag",
        f"open_clip:hf-hub:{REPOSITORY}",
    ],
)
def test_each_loader_reports_its_revision_and_returns_to_it(name, upload, tagged):
    library = name.partition(":")[0]
    upload(FIRST, library)
    record = load_encoder(name).record(name)
    upload(SECOND, library)
    newest = load_encoder(name).record(name)
    assert (record.revision, newest.revision, record.accepts(newest)) == (FIRST, SECOND, False)
    for text in (True, False):
        assert load_encoder(name, text=text, revisions=revisions_of([record])).record(name) == record


def test_an_open_clip_tag_keeps_its_preprocessing(upload, tagged):
    upload(FIRST, "open_clip")
    _, _, preprocess = open_clip.create_model_and_transforms("Tagged", "tag")
    image = fakes.picture(0, 0).resize((50, 40))
    assert load_encoder("open_clip:Tagged:tag").preprocess(image).equal(preprocess(image))


def test_a_newer_upload_locks_nobody_out(upload):
    upload(FIRST)
    answers = fit().predict("photos", cache=False)
    upload(SECOND)
    model = ImageClassifier.load("model")
    assert model.predict("photos", cache=False) == answers
    model.save("bundled", with_encoders=True)
    ImageClassifier.load("bundled").add(fakes.make_swatches("more", 1, 10)).save("added")
    assert revisions("added") == [FIRST, FIRST]
    evaluate.main(["added", "photos", "--out", "tested", "--report", "false"])


def test_an_episodic_model_is_tested_with_its_own_revision(upload, train):
    upload(FIRST)
    arguments = ["--config", "cdkt_cub.yaml", *CDKT[4:], "--backbone", NAME]
    train(*arguments, "--output_dir", "run")
    upload(SECOND)
    train(*arguments, "--from_model", "run/model", "--output_dir", "tested")
    assert revisions("tested/model") == [FIRST]


def test_a_revision_that_is_gone_gives_way_only_to_the_same_weights(upload, caplog):
    first = upload(FIRST)
    fit()
    second = upload(SECOND)
    shutil.move(first, "original")
    with pytest.raises(FewShotError, match="are not those"):
        ImageClassifier.load("model")
    assert f"revision {FIRST[:12]}" in caplog.text
    shutil.copytree("original", second, dirs_exist_ok=True)
    ImageClassifier.load("model").save("again")
    assert revisions("again") == [SECOND, SECOND]


def test_a_model_of_format_3_learns_its_revision_when_it_is_saved_again(upload):
    upload(FIRST)
    fit()
    description = json.loads(Path("model/model.json").read_text())
    for encoder in description["encoders"]:
        del encoder["revision"]
    Path("model/model.json").write_text(json.dumps(description | {"format_version": 3}))
    ImageClassifier.load("model").save("again")
    assert (revisions("model"), revisions("again")) == ([None, None], [FIRST, FIRST])
