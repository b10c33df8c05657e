"""Finding defects through the commands, and through a user's own `Trainer`."""

import json
import shutil
from pathlib import Path

import pytest
import pytorch_lightning as pl
from sklearn.metrics import average_precision_score, roc_auc_score

from fewshot_gp import AnomalyDataModule, AnomalyDetector, GPAnomaly, cli
from fewshot_gp.methods import METHODS, AnomalyMethod
from tests import fakes
from tests.commands import metrics, table


@pytest.fixture
def keys(dino):
    return ["-c", "gp_anomaly.yaml", "--data.encoders", [dino], "--model.resolution", 112, "--output_dir", "run"]


@pytest.mark.parametrize("name", [name for name, method in METHODS.items() if issubclass(method, AnomalyMethod)])
def test_every_detector_is_trained_tested_and_used(name, keys, train, predict):
    overlay = [] if name == "gp_anomaly" else ["-c", f"methods/{name}.yaml"]
    printed = train(*keys, *overlay, "--data.path", fakes.make_mvtec("bottle"), "--report", "true").out
    found = metrics("run")
    assert (found["auroc"], found["catches"], found["good_images"], found["bad_images"]) == (1, 1, 4, 3)
    assert found["pixel_auroc"] > 0.95
    assert "caught 100% of 3" in printed
    assert "look least like the rest" in Path("run/report.html").read_text("utf-8")
    assert "already finished" in train(*keys, *overlay, "--data.path", "bottle").out

    predict("run", "bottle/test", "--out", "answers.csv", "--sort", "score")
    rows = table("answers.csv")
    assert ["stain" in row["path"] and row["anomalous"] == "true" for row in rows] == [True] * 3 + [False] * 4
    assert sum(row["anomalous"] == "true" for row in rows[3:]) == 4 * found["false_alarms"]


def test_the_metrics_are_those_of_scikit_learn(keys, train):
    fakes.make_mvtec("bottle")
    fakes.make_parts("bottle/test/invisible", 3, 300)
    train(*keys, "--data.path", "bottle", "--data.shots", 2)
    answers = AnomalyDetector.load("run").predict("bottle/test")
    pair = ["good" not in answer.path for answer in answers], [answer.score for answer in answers]
    assert metrics("run")["auroc"] == pytest.approx(roc_auc_score(*pair))
    assert metrics("run")["average_precision"] == pytest.approx(average_precision_score(*pair))
    assert metrics("run")["independent_images"] == 2


def test_good_images_alone_give_the_model_of_the_python_class(keys, train, predict, dino):
    assert "has not been measured" in train(*keys, "--data.path", fakes.make_parts("good", 5), "--report", "true").out
    new = fakes.make_parts("new", 2, 50, stain=(0.5, 0.5))
    assert AnomalyDetector.load("run").predict(new) == AnomalyDetector(dino, resolution=112).fit("good").predict(new)

    shutil.copy(new / "50.png", new / "<b>=&.png")
    assert "uncalibrated" in predict("run", new, "--out", "answers.html").err
    page = Path("answers.html").read_text("utf-8")
    assert (page.count('alt="Its heat map"'), "<b>" in page) == (3, False)
    for name in ("answers.html", "answers.xlsx", "answers.jsonl", "answers.xlsx", "answers.jsonl"):
        predict("run", new, "--out", name)
    assert json.loads(Path("answers.jsonl").read_text().splitlines()[0])["anomalous"] is True
    assert "p-value" in predict("run", new).out
    assert "--abstain_rate cannot be used" in predict("run", new, "--abstain_rate", 0, fails=True).err
    assert "--together cannot be used with a detector" in predict("run", new, "--together", fails=True).err


def test_evaluate_leaves_out_the_learnt_images(keys, train, capsys):
    train(*keys, "--data.path", fakes.make_mvtec("bottle"))
    shutil.copy("bottle/train/good/0.png", "bottle/test/good/learnt.png")
    for place in ("bottle", "bottle/test"):
        cli.main(["evaluate", "run", place, "--out", "tested", "--overwrite", "true"])
        assert metrics("tested") == metrics("run")
    assert "has learnt 1 of the test images" in capsys.readouterr().err
    cli.main(["report", "run"])
    assert "gp_anomaly" in capsys.readouterr().out


def test_a_corrected_file_of_answers_can_be_added(keys, train, predict):
    train(*keys, "--data.path", fakes.make_parts("good", 3))
    predict("run", fakes.make_parts("new", 2, 50, stain=(0.5, 0.5)), "--out", "answers.csv")
    text = Path("answers.csv").read_text("utf-8")
    Path("answers.csv").write_text(text.replace("defective", "good", 1), "utf-8")
    assert len(AnomalyDetector.load("run").add("answers.csv").held_out_scores) == 4


@pytest.mark.parametrize("folder", ["photos", "photos/good"])
def test_one_class_is_sent_to_this_config(folder, refused, clip_name):
    fakes.make_parts(folder, 3)
    assert "gp_anomaly.yaml" in refused("-c", "gp_folder.yaml", "--data.path", "photos", "--data.encoders", [clip_name])


def test_a_refused_run_writes_nothing(keys, refused):
    assert "there are 6" in refused(*keys, "--data.path", fakes.make_mvtec("bottle"), "--data.shots", 7)
    assert "no folder or file botle" in refused(*keys, "--data.path", "botle")
    assert not Path("run").exists()


def test_a_user_s_own_trainer(dino):
    data, model = AnomalyDataModule(str(fakes.make_mvtec("bottle")), encoders=[dino]), GPAnomaly(resolution=112)
    trainer = pl.Trainer(max_epochs=3, logger=False, enable_progress_bar=False)
    trainer.fit(model, datamodule=data)
    (results,) = trainer.test(model, datamodule=data, verbose=False)
    assert (trainer.global_step, results["test/auroc"]) == (1, 1)
    trainer.save_checkpoint("own.ckpt")
    loaded = GPAnomaly.load_from_checkpoint("own.ckpt")
    assert trainer.test(loaded, datamodule=data, verbose=False) == [results]
    (predicted,) = trainer.predict(loaded, datamodule=data)
    loaded.save_model("model")
    answers = AnomalyDetector.load("model").predict([row["path"] for row in predicted])
    assert [answer.score for answer in answers] == [row["score"] for row in predicted]
