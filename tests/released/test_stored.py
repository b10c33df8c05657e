"""What users stored with release 0.1.0 opens, resumes and answers as it did."""

import json
import math
import shutil
import zipfile
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest
from torch.testing import assert_close

from fewshot_gp import GPEnsembleClassifier, ImageClassifier, grid, report
from fewshot_gp.models.predictor import PREDICTORS
from fewshot_gp.saved import SavedModel
from tests.commands import metrics, snapshot, table
from tests.released import world

MODELS = {
    folder.name: json.loads((folder / "model.json").read_text())
    for folder in zipfile.Path(world.ARCHIVE, "models/").iterdir()
}


def logarithms(probabilities):
    """Most answers are nearly certain, and a change would show in the other classes alone."""
    return {name: math.log(max(p, 1e-300)) for name, p in probabilities.items()}


def test_the_archive_has_a_model_of_every_kind_that_the_release_had():
    kinds = {description["predictor"] for description in MODELS.values()}
    assert len(kinds) == 21
    assert kinds <= PREDICTORS.keys()


@pytest.mark.parametrize("name", MODELS)
def test_a_model_answers_as_it_did(name, stored):
    if world.CLIP in str(MODELS[name]["encoders"]):
        world.write_clip()
    assert world.scores(f"models/{name}") == pytest.approx(stored["scores"][name], rel=1e-3, abs=1e-4)
    for found, expected in zip(world.answers(f"models/{name}"), stored["answers"][name], strict=True):
        for key in ("set", "examples"):
            assert found.pop(key) == expected.pop(key)
        assert logarithms(found.pop("top")) == pytest.approx(logarithms(expected.pop("top")), rel=1e-2, abs=1e-2)
        assert found == pytest.approx(expected, abs=2e-3)


def test_an_estimator_answers_as_it_did(stored):
    model = GPEnsembleClassifier.load("estimator")
    assert model.steps == 5
    found = model.predict_proba(np.load("features.npz")["test_features_a"])
    assert found == pytest.approx(np.array(stored["estimator"]), abs=1e-4)


@pytest.mark.parametrize("name", world.FINISHED)
def test_a_finished_run_is_left_alone_by_its_command_and_by_its_config(name, stored, capsys):
    before = snapshot("finished")
    for args in (world.FINISHED[name], ["--config", f"finished/{name}/config.yaml"]):
        world.train(args, f"finished/{name}")
        assert "already finished" in capsys.readouterr().out
    assert snapshot("finished") == before


def test_finished_runs_are_reported(stored):
    report.main(["finished"])
    found = sorted(float(row["accuracy"]) for row in table("report/results.csv"))
    assert found == sorted(metrics(f"finished/{name}")["accuracy"] for name in ("cdkt", "ensemble"))


@pytest.mark.parametrize("name", world.STOPPED)
def test_a_stopped_run_resumes_and_ends_as_an_unbroken_one_did(name, stored, capsys):
    world.train(world.STOPPED[name], f"stopped/{name}")
    assert f"Resuming from stopped/{name}/checkpoints/last.ckpt" in capsys.readouterr().err
    for key in ("accuracy", "nll", "brier", "set_size"):
        assert metrics(f"stopped/{name}")[key] == pytest.approx(stored["unbroken"][name][key], abs=2e-3)


@pytest.mark.parametrize("name", world.FINISHED)
def test_the_caches_serve_a_new_run_whole(name, stored):
    before = snapshot("cache")
    world.train(world.FINISHED[name], "again")
    assert snapshot("cache") == before
    assert metrics("again") == pytest.approx(metrics(f"finished/{name}"), abs=2e-3)


def test_a_plan_runs_its_other_task_and_is_reported(stored, capsys):
    (plan,) = map(str, Path("grid/plans").iterdir())
    grid.main([plan, "--task", "0"])
    assert "already finished" in capsys.readouterr().out
    grid.main([plan, "--task", "1"])
    grid.main([plan, "--report_only"])
    assert [row["shots"] for row in table("grid/report/results.csv")] == ["2", "4"]


def test_images_that_are_added_to_a_run_meet_its_settings(stored):
    """The model alone does not say how it was fitted. Its run does."""
    shutil.copytree("new", shutil.copytree("photos", "all"), dirs_exist_ok=True)
    world.train([*world.FINISHED["settings"], "--data.path", "all"], "whole")
    ImageClassifier.load("finished/settings", device="cpu").add("new").save("added")
    assert_close(*(SavedModel.load(x).predictor.export()[1] for x in ("added", "whole/model")))
    assert_close(*(SavedModel.load(x).predictor.hyper for x in ("added", "whole/model")))


def test_every_field_that_a_pickled_model_lacks_has_a_default_on_the_class(stored):
    had = {name for name, *_ in stored["names"]["fewshot_gp.saved"]["SavedModel"]}
    assert [x.name for x in fields(SavedModel) if x.name not in had and not hasattr(SavedModel, x.name)] == []
