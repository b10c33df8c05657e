"""What answers.html shows and says, and who may read it."""

import json
import os
import re
import shutil
import stat
from pathlib import Path

import pytest
import torch

from fewshot_gp import ImageClassifier
from fewshot_gp.calibration.decisions import HeldOut, Policy, Sample
from tests import fakes


@pytest.fixture
def _model(clip_name):
    ImageClassifier(clip_name).fit(fakes.make_swatches("photos", 6)).save("model")
    fakes.make_swatches("new", 1, 20)


def cards():
    return Path("answers.html").read_text().split("<section")[1:]


@pytest.mark.usefixtures("_model")
def test_a_confident_abstention_comes_first_with_its_reason(predict, monkeypatch):
    answers = ImageClassifier.load("model").predict(fakes.make_swatches("new", 3, 30))
    by_variance = sorted(answers, key=lambda answer: answer.variance)
    unfamiliar = by_variance[8:]
    monkeypatch.setattr(HeldOut, "limits", lambda *_: (0.0, (by_variance[7].variance + unfamiliar[0].variance) / 2))
    assert max(x.confidence for x in unfamiliar) > min(x.confidence for x in by_variance[:8])

    printed = predict("model", "new", "--out", "answers.html", "--cards", 9).err
    summary = "The page shows 9 of 16 answers, with 8 of 8 abstentions. Raise --cards"
    assert summary in printed
    assert summary in Path("answers.html").read_text()
    assert {re.search(r"new/\S+", card)[0] for card in cards()[:8]} == {x.path for x in unfamiliar}
    assert ["unlike the labelled images" in card for card in cards()] == [True] * 8 + [False]


@pytest.mark.usefixtures("_model")
def test_the_page_gives_the_policy_that_was_asked_for_and_says_when_images_were_judged_together(predict):
    predict("model", "new", "--out", "answers.html", "--max_error", 0.001)
    assert all("an error rate of at most 0.1%" in card for card in cards())
    assert "judged together" not in Path("answers.html").read_text()
    predict("model", "new", "--out", "answers.html", "--together", "--cards", 1)
    assert "judged together" in Path("answers.html").read_text()
    assert "largest mean is the label" not in Path("answers.html").read_text()


@pytest.mark.parametrize("policy", [Policy(), Policy(abstain_rate=0), Policy(max_error=0.4), Policy(max_error=1e-4)])
def test_an_answer_has_a_reason_exactly_if_it_is_abstained_on(policy):
    probabilities, variance = (3 * torch.randn(300, 3, dtype=torch.float64)).softmax(1), torch.rand(300).double()
    held_out = HeldOut.of(probabilities, probabilities.multinomial(1)[:, 0], variance)
    abstains = held_out.abstains(probabilities, variance, policy.abstain_rate, policy.max_error)
    rows = zip(probabilities.amax(1).tolist(), variance.tolist(), strict=True)
    assert [bool(held_out.reasons(*row, policy)) for row in rows] == abstains.tolist()


def test_a_confidence_just_below_the_limit_is_not_shown_as_equal_to_it():
    held_out = HeldOut(confidence=Sample.of(torch.tensor([0.7002])))
    assert "70.0% is below the 70.1%" in held_out.reasons(0.7001, None, Policy())[0]


@pytest.mark.usefixtures("_model")
@pytest.mark.parametrize(("private", "mode", "expected"), [("photos", 0o700, 0o600), ("new", 0o750, 0o640)])
def test_the_page_is_as_private_as_its_pictures(private, mode, expected, predict):
    def mode_of(name):
        predict("model", "new", "--out", name, "--cards", 1)
        return stat.S_IMODE(Path(name).stat().st_mode)

    umask = os.umask(0o022)
    try:
        assert mode_of("answers.html") == 0o644
        Path(private).chmod(mode)
        assert mode_of("answers.html") == mode_of("another.html") == expected
    finally:
        os.umask(umask)


def pictures(predict, model):
    """Returns the labelled images' pictures on the page for one image, and the number of missing ones."""
    image = fakes.save(fakes.swatch("red", 99), Path("asked.png"))
    printed = predict(model, image, "--out", "answers.html").err
    page = Path("answers.html").read_text()
    missing = page.count("Picture missing")
    assert ("Pictures are missing" in printed) == ("Pictures are missing" in page) == bool(missing)
    return re.findall(r'class="small" src="([^"]+)', page), missing


def other_photos_of_the_same_names():
    for path in fakes.make_swatches("photos", 6).glob("*/*.png"):
        fakes.picture(0, 0).save(path)


@pytest.mark.parametrize("has_full_paths", [True, False])
def test_pictures_are_found_from_anywhere_and_never_mistaken(has_full_paths, clip_name, predict, monkeypatch, tmp_path):
    for folder in ("project", "elsewhere", "moved"):
        Path(folder).mkdir()
    monkeypatch.chdir("project")
    ImageClassifier(clip_name).fit(fakes.make_swatches("photos", 6)).save("runs/model")
    if not has_full_paths:  # As the last release saved it.
        description = json.loads(Path("runs/model/model.json").read_text())
        for image in description["images"]:
            del image["full_path"]
        Path("runs/model/model.json").write_text(json.dumps(description))
    expected, missing = pictures(predict, "runs/model")
    assert (len(expected), missing) == (6, 0)

    monkeypatch.chdir("../elsewhere")
    other_photos_of_the_same_names()
    assert pictures(predict, "../project/runs/model") == (expected, 0)
    alone = shutil.copytree("../project/runs/model", "model")
    assert pictures(predict, alone) == ((expected, 0) if has_full_paths else ([], 6))
    moved = Path("../project").rename(tmp_path / "moved/renamed")
    assert pictures(predict, moved / "runs/model") == (expected, 0)
    assert pictures(predict, alone) == ([], 6)


def test_two_labelled_images_of_one_name_are_told_apart(clip_name, monkeypatch, tmp_path):
    model = ImageClassifier(clip_name).fit(fakes.make_swatches("photos", 1))
    second = tmp_path / "second"
    fakes.save(fakes.swatch("red", 50), second / "photos/red/0.png")
    monkeypatch.chdir(second)
    found = model.add({"red": "photos/red/0.png"}).explain(fakes.swatch("red", 99), heat_map=False)
    files = {found.example_files.find(record) for record in found.records if record.name == "photos/red/0.png"}
    assert files == {tmp_path / "photos/red/0.png", second / "photos/red/0.png"}
    assert "Picture missing" in model.predict("photos/red/0.png")._repr_html_()  # An answer has only the name.
