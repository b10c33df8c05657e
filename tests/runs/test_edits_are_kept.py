"""Running again, and reporting again, never costs a user's edits."""

import shutil
import stat
from pathlib import Path

import numpy as np
import pytest

from fewshot_gp import GPEnsembleClassifier, ImageClassifier, cli
from fewshot_gp._util.locks import locked
from tests import fakes
from tests.commands import metrics, own_folder, snapshot


@pytest.fixture
def features():
    np.savez("features.npz", **fakes.feature_arrays())
    return ["--config", "gp_features.yaml", "--data.path", "features.npz", "--output_dir", "run"]


@pytest.fixture
def photos(clip_name):
    return [*own_folder(clip_name, fakes.make_swatches("own", 2)), "--data.folds", 0, "--output_dir", "run"]


def kept(folder="run"):
    return sorted(path.relative_to(folder).as_posix() for path in Path(folder).rglob("*kept*"))


def append(path):
    content = Path(path).read_bytes() + b"\n"
    Path(path).write_bytes(content)
    return content


def test_overwriting_keeps_each_edited_file_and_an_edited_model(photos, train):
    photos += ["--trainer.log_every_n_steps", 1]
    train(*photos)
    train(*photos, "--overwrite", "true", "--seed", 1)
    assert kept() == []
    names = "review.csv", "config.yaml", "metrics.json", "logs/version_0/metrics.csv", "checkpoints/last.ckpt"
    edited = {name.replace(".", ".kept."): append(f"run/{name}") for name in names}
    Path("run/report.html").write_text("mine")
    edited["report.kept.html"] = b"mine"
    ImageClassifier.load("run").add({"heron": fakes.picture(0, 0)}).save("run", overwrite=True)

    printed = train(*photos, "--overwrite", "true").err
    assert kept() == sorted([*edited, "model-kept"])
    assert all(name in printed for name in kept())
    assert {name: Path("run", name).read_bytes() for name in edited} == edited
    assert "heron" in GPEnsembleClassifier.load("run/model-kept").classes_
    assert "heron" not in GPEnsembleClassifier.load("run").classes_


def test_a_run_of_an_earlier_release_is_kept_once(features, train):
    train(*features, "--data.shots", 2)
    Path("run/.run.json.written").unlink()
    before = Path("run/metrics.json").read_bytes()
    train(*features, "--overwrite", "true")
    assert Path("run/metrics.kept.json").read_bytes() == before
    assert "model-kept" in (first := kept())
    train(*features, "--overwrite", "true", "--seed", 1)
    assert kept() == first


def test_completing_a_run_keeps_edits_too(features, train):
    train(*features)
    config = append("run/config.yaml")
    Path("run/curves.json").unlink()
    train(*features)
    assert kept() == ["config.kept.yaml"]
    assert Path("run/config.kept.yaml").read_bytes() == config


def test_a_moved_run_keeps_its_links_and_permissions(features, train):
    train(*features)
    Path("run").rename("moved")
    for name in ("metrics.json", "config.yaml"):
        Path("moved", name).chmod(0o600)
    Path("moved/curves.json").rename("curves.json")
    Path("moved/curves.json").symlink_to("../curves.json")
    train(*features, "--output_dir", "moved", "--overwrite", "true", "--data.shots", 2)
    assert Path("moved/curves.json").is_symlink()
    assert {stat.S_IMODE(Path("moved", x).stat().st_mode) for x in ("metrics.json", "config.yaml")} == {0o600}
    assert kept("moved") == []


def test_a_review_file_that_is_an_input_or_in_use_is_refused(photos, train, refused):
    train(*photos)
    rows = [f"{path.absolute()},{path.parent.name}" for path in Path("own").glob("*/*.png")]
    Path("run/review.csv").write_text("\n".join(["path,label", *rows]))
    with locked(Path("run/.review.csv.lock")):
        before = snapshot("run")
        assert "in use" in refused(*photos, "--overwrite", "true")
    assert "one of the inputs" in refused(*photos, "--data.path", "run/review.csv", "--overwrite", "true")
    assert snapshot("run").items() <= before.items()


def test_evaluate_replaces_its_own_run_and_never_a_trained_one(features, train, capsys):
    train(*features)
    shutil.copytree("run", "other")
    evaluate = ["evaluate", "other", "features.npz", "--report", "false", "--overwrite", "true", "--out"]
    before = snapshot("run")
    with pytest.raises(SystemExit, match="1"):
        cli.main([*evaluate, "run"])
    assert "holds a training run" in capsys.readouterr().err
    assert snapshot("run") == before
    cli.main([*evaluate, "checked"])
    config = append("checked/config.yaml")
    cli.main([*evaluate, "checked"])
    assert Path("checked/config.kept.yaml").read_bytes() == config
    assert metrics("checked")["accuracy"] == metrics("run")["accuracy"]


def test_a_report_keeps_edited_files_and_those_that_it_no_longer_writes(features, train):
    train(*features)
    cli.main(["report", "run", "absent"])
    edited = {name.replace(".", ".kept."): append(f"report/{name}") for name in ("results.tex", "left_out.csv")}
    Path("report/results.md").write_text("My own words.")
    edited["results.kept.md"] = b"My own words."
    cli.main(["report", "run", "--metrics", "nll"])
    assert {name: Path("report", name).read_bytes() for name in kept("report")} == edited
    assert not Path("report/left_out.csv").exists()


def test_a_grid_refuses_a_foreign_report_before_it_runs_a_task(capsys):
    Path("grid.yaml").write_text("configs: [demo.yaml]")
    Path("out/report").mkdir(parents=True)
    Path("out/report/results.csv").write_text("mine")
    before = snapshot(".")
    with pytest.raises(SystemExit, match="1"):
        cli.main(["grid", "grid.yaml", "--out", "out"])
    assert "would be lost" in capsys.readouterr().err
    assert snapshot(".") == before
