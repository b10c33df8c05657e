import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from fewshot_gp.errors import FewShotError
from fewshot_gp.images.reading import ImageFormat
from fewshot_gp.models.cdkt.predictor import CDKTPredictor
from fewshot_gp.models.ensemble.tuner import EnsembleTuner
from fewshot_gp.models.episodic import Calibration
from fewshot_gp.records import EncoderRecord, Features, Tasks
from fewshot_gp.saved import SavedModel
from tests.fakes import clusters


@pytest.fixture
def saved(tmp_path):
    SavedModel("gp_ensemble", EnsembleTuner(clusters([2, 2]), 3).fit()).save(tmp_path / "model")
    return tmp_path / "model"


@pytest.mark.parametrize("shots", [1, 4])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_an_ensemble_predicts_the_same_after_a_move(shots, dtype, tmp_path):
    predictor = EnsembleTuner(clusters([shots] * 3, prior=2, dtype=dtype), 5).fit()
    model = SavedModel("gp_ensemble", predictor, ["é", "007", "b"], [EncoderRecord("a", "1")], 0, torch.randn(3, 12))
    model.save(tmp_path / "model")
    loaded = SavedModel.load((tmp_path / "model").rename(tmp_path / "moved"))
    test = clusters([5] * 3, prior=2, seed=1).features
    assert_close(loaded.predictor.predict(test), predictor.predict(test), rtol=0, atol=0)
    assert (loaded.classes, loaded.encoders, loaded.prior_encoder) == (model.classes, model.encoders, 0)
    assert_close(loaded.text_embeddings, model.text_embeddings)


def test_cdkt_keeps_its_weights_settings_and_calibration(tmp_path):
    predictor = CDKTPredictor("conv4", ImageFormat(16), 0.3, -2.0, 7, 32)
    pixels = torch.rand(4, 3, 16, 16)
    predictor.embed(pixels)  # Moves batch norm's statistics.
    predictor.calibration = Calibration(0.1, 5, 1)
    SavedModel("cdkt", predictor.eval()).save(tmp_path / "model")
    loaded = SavedModel.load(tmp_path / "model").predictor
    assert_close(loaded.embed(pixels), predictor.embed(pixels), rtol=0, atol=0)
    assert (loaded.settings(), loaded.calibration) == (predictor.settings(), predictor.calibration)


def test_a_newer_format_is_refused(saved):
    description = json.loads((saved / "model.json").read_text())
    (saved / "model.json").write_text(json.dumps(description | {"format_version": 99}))
    with pytest.raises(FewShotError, match=r"format version 99.*Upgrade"):
        SavedModel.load(saved)


@pytest.mark.parametrize("file", ["model.json", "tensors.safetensors"])
@pytest.mark.parametrize("damage", ["absent", "cut short"])
def test_a_damaged_model_is_named(saved, file, damage):
    (saved / file).unlink() if damage == "absent" else (saved / file).write_bytes((saved / file).read_bytes()[:50])
    with pytest.raises(FewShotError, match=str(saved)):
        SavedModel.load(saved)


def test_saving_never_overwrites_unasked(saved):
    (saved / "notes.txt").write_text("mine")
    model = replace(SavedModel.load(saved), classes=["new", "names"])
    with pytest.raises(FewShotError, match="already holds a model"):
        model.save(saved)
    model.save(saved, overwrite=True)
    assert SavedModel.load(saved).classes == ["new", "names"]
    assert (saved / "notes.txt").exists()


def test_a_model_wins_over_a_copy_that_is_nested_in_it(saved):
    model = SavedModel.load(saved)
    replace(model, classes=["nested", "copy"]).save(saved / "model")
    replace(model, classes=["new", "names"]).save(saved, overwrite=True)
    assert [SavedModel.load(x).classes for x in (saved, saved.parent)] == [["new", "names"]] * 2
    (saved / "model.json").unlink()
    with pytest.raises(FewShotError, match=r"no model\.json"):
        SavedModel.load(saved)


@pytest.mark.slow
def test_loading_needs_no_lightning(saved):
    code = f"import sys, fewshot_gp; fewshot_gp.GPEnsembleClassifier.load({str(saved)!r}); print(sorted(sys.modules))"
    assert (
        "lightning"
        not in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    )


@pytest.mark.parametrize("kind", ["gp_ensemble", "gp_ensemble_one_shot", "gp_ensemble_paper", "linear", "cdkt"])
def test_a_model_of_format_1_still_predicts_the_same(kind):
    """Loading computes the whitening and the posterior again, so a change to either would alter users' models."""
    folder = Path(__file__).parent / "format_1"
    given, predictor = load_file(folder / "examples.safetensors"), SavedModel.load(folder / kind).predictor
    if kind == "cdkt":
        features = predictor.embed(given["pixels"])[None]
        prediction = predictor.predict(Tasks(features[:, :3], torch.arange(3)[None], features[:, 3:], 3))
    else:
        prediction = predictor.predict(Features((given["a"], given["b"]), given["prior"]))
    for name in ("scores", "probabilities", "uncertainty"):
        assert_close(getattr(prediction, name), given[f"{kind}.{name}"], rtol=1e-3, atol=1e-3)


def test_the_trained_model_of_the_benchmarks_can_be_tested(train):
    folder = Path(__file__).parents[1] / "benchmarks/models/cdkt_mini_imagenet"
    few = ["--data.val_episodes", 5, "--data.test_episodes", 5, "--data.queries", 3]
    train("--config", "cdkt_mini_imagenet.yaml", "--from_model", folder, *few, "--output_dir", "run")
    assert json.loads(Path("run/metrics.json").read_text())["accuracy"] > 0.5  # Chance is 0.2.
