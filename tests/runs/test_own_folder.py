"""Runs on a user's own images."""

import shutil
from pathlib import Path
from unittest.mock import ANY

import numpy as np
import pytest

from fewshot_gp import GPEnsembleClassifier
from fewshot_gp.experiments.report import write_report
from fewshot_gp.saved import SavedModel
from tests import fakes
from tests.commands import QUICK, metrics, own_folder, snapshot, table


def test_cross_validation_fits_everything_again_without_each_fold(train, clip_name):
    printed = train(*own_folder(clip_name, fakes.make_swatches("own", 7)), "--data.folds", 3, "--output_dir", "run")
    assert "cross-validated in 3 folds" in printed.out
    assert not [line for line in printed.err.splitlines() if line.startswith("Warning") and "cross-validated" in line]
    rows = SavedModel.load("run/model").predictor.train
    (x,), prior, y = [x.numpy() for x in rows.features.encoded], rows.features.prior.numpy(), rows.labels.numpy()
    own, covered = np.zeros(28), np.zeros(28)
    for held in (np.arange(28) % 7 % 3 == fold for fold in range(3)):
        model = GPEnsembleClassifier().fit(x[~held], y[~held], prior[~held], views=rows.views[0].numpy()[~held])
        own[held] = model.predict_proba(x[held], prior[held])[np.arange(held.sum()), y[held]]
        covered[held] = model.predict_set(x[held], prior[held])[np.arange(held.sum()), y[held]]
    found = metrics("run")
    assert (found["nll"], found["set_coverage"]) == pytest.approx((-np.log(own).mean(), covered.mean()), rel=1e-3)
    assert found["cross_validation_folds"] == 3
    assert "own (cross-validated)" in write_report([Path("run")], Path("report"))


@pytest.mark.parametrize("tested", [False, True])
@pytest.mark.slow
def test_the_report_lists_a_wrong_label_and_a_copy(tested, train, clip_name):
    root = fakes.make_swatches("own", 8)
    fakes.swatch("red", 50).save(root / "blue/=<b>wrong.png")
    shutil.copy(root / "green/0.png", root / "green/0 copy.png")
    test = ["--data.test_path", fakes.make_swatches("test", 2, 20)] * tested
    train(*own_folder(clip_name, root), *test, "--report", "true", "--output_dir", "run")
    review = [(row["finding"], row["path"], row["other_label"]) for row in table("run/review.csv")]
    assert ("likely mislabelled", "own/blue/=<b>wrong.png", "red") in review[:2]
    assert ("copy", "own/green/0.png", "green") in review
    page = Path("run/report.html").read_text()
    assert ("=&lt;b&gt;wrong.png" in page, "<b>wrong" in page, "0 copy.png" in page) == (True, False, True)
    assert ("cross-validated" in page) == ("cross_validation_folds" in metrics("run")) == (not tested)


@pytest.mark.parametrize(("count", "keys"), [(1, []), (3, ["--data.folds", 0])])
def test_with_nothing_to_test_on_a_model_is_saved_and_no_figure_is_claimed(count, keys, train, predict, clip_name):
    args = [*own_folder(clip_name, fakes.make_swatches("own", count)), *keys, "--report", "true", "--output_dir", "run"]
    assert "without being measured" in train(*args).err
    assert metrics("run").keys() == {"accuracy_low", "accuracy_high", "independent_images"}
    assert "The model could not be tested." in Path("run/report.html").read_text()
    assert "already finished" in train(*args).out
    assert "red" in predict("run", "own/red/0.png").out.splitlines()[1].split()[1]


@pytest.mark.parametrize("method", ["gp_ensemble", "linear_probe"])
def test_unequal_classes_and_outliers_under_cross_validation(method, train, clip_name):
    for colour, count in {"red": 1, "green": 2, "blue": 9}.items():
        fakes.make_swatches("own", count, colours=[colour])
    outliers = ["--data.ood_paths", f"[{fakes.make_swatches('other', 3, colours=['yellow'])}]"]
    printed = train(*own_folder(clip_name, "own"), *outliers, "--method", method, "--output_dir", "run")
    assert "count in no figure: red" in printed.err
    assert (metrics("run")["accuracy"] * 11) % 1 == pytest.approx(0)
    assert metrics("run")["ood/other/matched"] == 0


def test_a_run_knows_its_images_and_not_their_place(train, refused, clip_name):
    train(*own_folder(clip_name, fakes.make_swatches("own")), "--output_dir", "run")
    before, moved = snapshot("run"), Path("own").rename("moved")
    assert "already finished" in train(*own_folder(clip_name, moved), "--output_dir", "run").out
    fakes.make_swatches(moved, 1, 9, ["red"])
    assert "have changed" in refused(*own_folder(clip_name, moved), "--output_dir", "run")
    (moved / "red/bad.jpg").touch()
    args = [*own_folder(clip_name, moved), "--output_dir", "run", "--overwrite", "true"]
    assert "--data.skip_unreadable true" in refused(*args)
    assert snapshot("run") == before
    assert "encoded 4 images" in train(*args, "--data.skip_unreadable", "true").err  # One, and its views.


def test_a_saved_model_is_tested_on_a_folder_of_some_of_its_classes(train, clip_name):
    test = fakes.make_swatches("test", 3, 20, ["red", "blue"])
    (test / "red").rename(test / "RED")
    train(*own_folder(clip_name, fakes.make_swatches("own")), "--data.test_path", test, "--output_dir", "a")
    train(*own_folder(clip_name, test), "--from_model", "a/model", "--output_dir", "b")
    assert metrics("a") == metrics("b") | {"independent_images": ANY}
    assert "fitted on 20 of the test images" in train(*own_folder(clip_name, "own"), "--from_model", "a/model").err


@pytest.mark.slow
def test_two_processes_cross_validate_as_one_does(train, clip_name):
    args = [*own_folder(clip_name, fakes.make_swatches("own")), "--trainer.accelerator", "cpu"]
    fakes.swatch("red", 50).save("own/blue/wrong.png")
    for count in (1, 2):
        train(*args, "--trainer.devices", count, "--output_dir", count)
    assert metrics("2") == pytest.approx(metrics("1"), abs=1e-6)
    assert table("2/review.csv") == table("1/review.csv") != []


@pytest.mark.slow
def test_cdkt_is_tested_on_classes_that_it_never_saw(train, refused, data_root):
    args = [
        "-c",
        "cdkt_folder.yaml",
        *QUICK,
        "--trainer.max_steps",
        3,
        "--data.path",
        data_root / "CUB_200_2011/images",
    ]
    assert "5 new classes of images" in train(*args, "--report", "true", "--output_dir", "run").out
    assert len(SavedModel.load("run/model").predictor.trained_classes) == 10
    assert "Lower --data.ways" in refused(*args, "--data.ways", 7)
    assert "--data.path" in refused("-c", "cdkt_folder.yaml")
