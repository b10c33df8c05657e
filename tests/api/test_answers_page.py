"""What answers.html shows and says, and who may read it."""

import os
import re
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
