"""What users stored with an earlier release opens, resumes and answers as it did."""

import json
import math
import pickle
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import yaml
from torch.testing import assert_close

from fewshot_gp import GPEnsembleClassifier, ImageClassifier, grid, method_class, report
from fewshot_gp.models.predictor import PREDICTORS
from fewshot_gp.saved import SavedModel
from tests.commands import metrics, snapshot, table
from tests.examples import check_example
from tests.labelling.running import Server
from tests.methods.test_own_trainer import figures, trainer
from tests.released import world
from tests.released.caches import assert_nothing_was_encoded_again

MODELS = {
    (release, folder.name): json.loads((folder / "model.json").read_text())
    for release, archive in world.ARCHIVES.items()
    for folder in zipfile.Path(archive, "models/").iterdir()
}
EXAMPLES = {file.name: file.read_text() for file in zipfile.Path(world.ARCHIVES["0.2.0"], "examples/").iterdir()}
PLUGIN = "extending_0.py"


def logarithms(probabilities):
    """Most answers are nearly certain, and a change would show in the other classes alone."""
    return {name: math.log(max(p, 1e-300)) for name, p in probabilities.items()}


def upgrade_step(name):
    """What the changelog says to give a new run for the former figures. A stopped run needs none of it."""
    return ["--model.test_sweeps", "30"] if name == "cdkt" else []


def assert_repeats(name, folder, released):
    """Its scores are the release's. Sets, abstaining and the default recipe's calibration are those of a run today."""
    shutil.rmtree("cache")
    world.train(["--config", f"{folder}/config.yaml", *upgrade_step(name)], "today")
    found = metrics(folder)
    assert found == pytest.approx(metrics("today"), abs=2e-3)
    recalibrated = json.loads(Path(folder, "model/model.json").read_text())["predictor"] == "gp_ensemble"
    for key in released.keys() & ({"accuracy"} if recalibrated else {"accuracy", "nll", "brier", "ece", "brier_raw"}):
        assert found[key] == pytest.approx(released[key], abs=2e-3)


def test_the_archive_has_a_model_of_every_kind_that_the_release_had(release):
    kinds = {description["predictor"] for (own, _), description in MODELS.items() if own == release}
    assert len(kinds) == {"0.1.0": 21, "0.2.0": 28}[release]
    assert kinds <= PREDICTORS.keys()


@pytest.mark.parametrize(("release", "name"), MODELS)
def test_a_model_answers_as_it_did(release, name, stored):
    if world.CLIP in str(MODELS[release, name]["encoders"]):
        world.write_clip()
    assert world.scores(f"models/{name}") == pytest.approx(stored["scores"][name], rel=1e-3, abs=1e-4)
    for found, expected in zip(world.answers(f"models/{name}"), stored["answers"][name], strict=True):
        for key in ("set", "examples"):
            assert found.pop(key) == expected.pop(key)
        assert logarithms(found.pop("top")) == pytest.approx(logarithms(expected.pop("top")), rel=1e-2, abs=1e-2)
        expected["abstain"] |= expected["confidence"] < 0.5  # Every model flags what is more likely wrong than right.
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
    assert_repeats(name, f"stopped/{name}", stored["unbroken"][name])


@pytest.mark.parametrize("name", world.FINISHED)
def test_the_caches_serve_a_new_run_whole(name, stored):
    before = snapshot("cache")
    world.train([*world.FINISHED[name], *upgrade_step(name)], "again")
    assert_nothing_was_encoded_again("cache", before)
    assert_repeats(name, "again", metrics(f"finished/{name}"))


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


@pytest.mark.parametrize(("release", "name"), [key for key in MODELS if key[0] == "0.2.0"])
def test_a_model_of_any_kind_pickles(release, name, stored):
    model = SavedModel.load(f"models/{name}")
    assert_close(pickle.loads(pickle.dumps(model)).predictor.export()[1], model.predictor.export()[1])


@pytest.mark.parametrize("release", ["0.2.0"])
def test_the_files_of_the_labelling_page_open_whole(stored):
    server = Server("photos", world.PIXELS, "photos-labels.csv")
    server.settings.pop("templates")
    try:
        page = server.start()
        assert page.labels() == {f"{name}/{number}.png": name for name in "abc" for number in (0, 1)}
        assert [card["name"] for card in page.review("skipped")] == ["a/2.png"]
    finally:
        server.stop()
    for found, expected in zip(world.answers("photos-results/model"), stored["page_answers"], strict=True):
        assert found["label"] == expected["label"]
        assert found["confidence"] == pytest.approx(expected["confidence"], abs=1e-4)


@pytest.mark.parametrize("name", [name for name in EXAMPLES if name != PLUGIN])
def test_an_example_of_the_last_manual_runs(name, example_files):
    check_example(EXAMPLES[name])


def test_the_plugin_of_the_last_manual_trains(train, tables):
    Path("my_parts.py").write_text(EXAMPLES[PLUGIN])
    task = ["--data.dataset", "digit_classes", "--data.ways", 3, "--data.queries", 3, "--data.test_episodes", 50]
    method = ["--plugins", "my_parts.py", "--method", "nearest_l1", "--backbone", "pixels:8"]
    train(*method, *task, "--data.val_episodes", 10, "--trainer.max_steps", 2, "--output_dir", "mine")
    assert metrics("mine")["accuracy"] > 0.7


@pytest.mark.parametrize("name", ["cdkt", "ensemble"])
@pytest.mark.parametrize("is_alone", [False, True])
def test_a_checkpoint_opens_in_a_script_and_gives_the_accuracy_of_its_run(name, is_alone, stored, caplog):
    config = yaml.safe_load(Path(f"finished/{name}/config.yaml").read_text())
    method = method_class(config["method"])
    path = f"finished/{name}/checkpoints/last.ckpt"
    if is_alone:
        arguments = {"backbone": "tiny"} if name == "cdkt" else {}
        model = method.load_from_checkpoint(shutil.copy(path, "alone.ckpt"), **arguments)
    else:
        model = method.load_from_checkpoint(path)
    assert ("The defaults are assumed" in caplog.text) == is_alone
    found = figures(trainer().test(model, datamodule=method.data_class(**config["data"])))
    assert found["accuracy"] == pytest.approx(metrics(f"finished/{name}")["accuracy"])
    assert found["brier_raw"] == pytest.approx(metrics(f"finished/{name}")["brier_raw"], abs=0.02)
    model.save_model("saved")
    assert SavedModel.load("saved").predictor.held_out.confidence is not None
