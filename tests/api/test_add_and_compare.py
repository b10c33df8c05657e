"""The add and compare commands."""

import shutil
from pathlib import Path

import pytest

from fewshot_gp import AnomalyDetector, ImageClassifier
from fewshot_gp.api.comparison import Case, Comparison
from fewshot_gp.cli import main
from tests import fakes
from tests.commands import CDKT, own_folder, snapshot, table


def run(capsys, *words, fails=False):
    capsys.readouterr()
    if not fails:
        main(list(words))
        return capsys.readouterr().out
    with pytest.raises(SystemExit, match="1"):
        main(list(words))
    return capsys.readouterr().err


@pytest.fixture
def old(clip_name):
    ImageClassifier(clip_name).fit(fakes.make_swatches("photos", 3, colours=["red", "green", "blue"])).save("old")
    fakes.make_swatches("more", 3, colours=["yellow"])


def test_add_needs_no_old_image_changes_no_old_file_and_compare_shows_the_gain(old, capsys):
    shutil.rmtree("photos")
    before = snapshot("old")
    run(capsys, "add", "old", "more", "--out", "new")
    assert snapshot("old") == before
    assert len(ImageClassifier.load("new").examples) == 12
    assert "already holds a model" in run(capsys, "add", "old", "more", "--out", "new", fails=True)
    assert "all of these images already" in run(capsys, "add", "new", "more", "--out", "newer", fails=True)
    assert "no file or folder mroe" in run(capsys, "add", "old", "mroe", "--out", "newer", fails=True)

    fakes.make_swatches("tested", 14)
    for name in ("changes.csv", "changes.html", "changes.html"):
        printed = run(capsys, "compare", "old", "new", "tested", "--out", name)
    assert "Of 44 images, new fixed" in printed
    assert "new is better" in printed
    assert "Left out 12 images" in printed
    fixed = [row for row in table("changes.csv") if row["change"] == "fixed"]
    answers = ImageClassifier.load("new").predict([f"tested/yellow/{number}.png" for number in range(3, 14)])
    assert {row["path"] for row in fixed if row["truth"] == "yellow"} == {
        x.path for x in answers if x.label == "yellow"
    }
    assert Path("changes.html").read_text().count("data:image/jpeg") == len(table("changes.csv"))
    assert "No image tells them apart" in run(capsys, "compare", "new", "new", "tested")
    assert "Neither model has the classes yellow" in run(capsys, "compare", "old", "old", "tested", fails=True)
    assert "every one of these" in run(capsys, "compare", "old", "new", "more", fails=True)


def test_both_work_with_detectors_and_several_labels_and_refuse_the_rest_by_name(old, dino, clip_name, train, capsys):
    AnomalyDetector(dino).fit(fakes.make_parts("good", 3)).save("detector")
    fakes.make_parts("parts/good", 2, 10)
    fakes.make_parts("parts/stained", 1, 20, stain=(0.5, 0.5))
    run(capsys, "add", "detector", "parts", "--out", "detector2")
    fakes.make_parts("parts/stained", 2, 30, stain=(0.3, 0.5))
    assert "Of 2 images" in run(capsys, "compare", "detector", "detector2", "parts")

    for name, count, first in (("a", 4, 0), ("b", 16, 10), ("c", 16, 50)):
        fakes.make_spotted(f"{name}/labels.csv", count, first)
    ImageClassifier(clip_name, multi_label=True).fit("a/labels.csv").save("tags")
    run(capsys, "add", "tags", "b/labels.csv", "--out", "tags2")
    assert "tags2 is better" in run(capsys, "compare", "tags", "tags2", "c/labels.csv")

    assert "a detector of defects" in run(capsys, "compare", "old", "detector", "more", fails=True)
    train(*CDKT, "--output_dir", "episodic")
    assert "cdkt keeps no images" in run(capsys, "add", "episodic", "more", "--out", "x", fails=True)
    fakes.make_swatches("tested", 2, 40, colours=["red", "blue"])
    assert "right in episodic" in run(capsys, "compare", "old", "episodic", "tested", "--support", "photos")


def test_training_on_corrections_alone_names_the_add_command(old, predict, train, clip_name):
    predict("old", "photos", "--out", "answers.csv")
    Path("answers.csv").write_text(Path("answers.csv").read_text().replace(",true,,,", ",true,,x,"))
    assert "fewshot-gp add MODEL answers.csv" in train(*own_folder(clip_name, "answers.csv")).err


@pytest.mark.parametrize(("groups", "expected"), [(range(9), 20 / 512), ([0, 0, 0, 0, 1, 1, 1, 1, 2], 1)])
def test_eight_fixed_and_one_broken_is_more_than_chance_only_if_they_are_independent(groups, expected):
    right, wrong = frozenset("a"), frozenset("b")
    answers = [(wrong, right)] * 8 + [(right, wrong)]
    cases = [Case(Path(), group, right, own) for group, own in zip(groups, answers, strict=True)]
    assert Comparison(["old", "new"], cases, 0, False).p_value() == pytest.approx(expected)


@pytest.mark.parametrize("names", [["old", "new"], ["new", "old"]])
def test_one_large_group_does_not_decide_which_model_is_better(names):
    right, wrong = frozenset("a"), frozenset("b")
    step = 1 if names[0] == "old" else -1
    singles = [Case(Path(f"{n}.png"), n, right, (wrong, right)[::step]) for n in range(12)]
    burst = [Case(Path(f"burst{n}.png"), "burst", right, (right, wrong)[::step]) for n in range(30)]
    verdict = Comparison(names, singles + burst, 0, False).sentences()[0]
    assert "new is better. Related images count once" in verdict
