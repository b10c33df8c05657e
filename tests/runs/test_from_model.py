import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from fewshot_gp.saved import SavedModel
from tests import fakes
from tests.commands import CDKT, ensemble, metrics, snapshot

GIVEN = ["--from_model", "a/model", "--output_dir", "b"]


@pytest.mark.parametrize(
    "keys",
    [
        ["--model.kernel", "matern", "--model.learn_prior_mean", "true", "--model.batch_norm", "true"],
        ["--model.average_mirrored", "true"],
        ["--model.objective", "pl", "--backbone", "resnet10"],
        ["--config", "methods/protonet.yaml", "--backbone", "timm:test_resnet"],
    ],
    ids=["ml", "mirrored", "pl", "protonet"],
)
@pytest.mark.slow
def test_the_model_alone_repeats_its_run_s_figures(keys, train):
    train(*CDKT, *keys, "--output_dir", "a")
    assert "no effect" not in train(*CDKT, *GIVEN).err
    assert metrics("b") == metrics("a")
    assert not Path("b/checkpoints").exists()
    assert "already finished" in train("--config", "b/config.yaml").out


@pytest.mark.parametrize(
    ("keys", "ways", "shots"),
    [
        (["--data.ways", 3, "--data.shots", 4], 3, 4),
        (["--data.ways", 3, "--data.shots", "[1, 5, 2]"], 3, [1, 5, 2]),
        (["--data.dataset", "omniglot"], 5, 1),
    ],
)
@pytest.mark.slow
def test_another_task_keeps_the_weights_and_is_calibrated_for_itself(keys, ways, shots, train):
    train(*CDKT, "--output_dir", "a")
    before = snapshot("a")
    train(*CDKT, *keys, "--data.image_size", "null", *GIVEN)
    old, new = (SavedModel.load(f"{run}/model").predictor for run in "ab")
    torch.testing.assert_close(new.state_dict(), old.state_dict(), rtol=0, atol=0)
    assert (new.calibration.ways, new.calibration.shots) == (ways, shots)
    assert new.calibration.temperature != old.calibration.temperature
    assert metrics("b")["ece"] != metrics("b")["ece_raw"]
    assert snapshot("a") == before


def test_testing_on_training_classes_says_so(train):
    train(*CDKT, "--config", "cdkt_cross.yaml", "--data.queries", 3, "--data.test_episodes", 5, "--output_dir", "a")
    assert "not few-shot" in train(*CDKT, "--data.dataset", "mini_imagenet", *GIVEN).err
    assert "not few-shot" not in train(*CDKT, "--from_model", "a/model").err


def test_training_keys_are_said_to_have_no_effect(train):
    train(*CDKT, "--output_dir", "a")
    printed = train(*CDKT, "--model.temperature", 1, "--backbone", "conv6", *GIVEN).err
    assert "no effect: model.temperature, backbone" in printed
    assert metrics("b") == metrics("a")


def test_a_run_knows_its_model_by_content(train, refused):
    train(*CDKT, "--output_dir", "a")
    train(*CDKT, *GIVEN)
    shutil.copytree("a/model", "moved")
    assert "already finished" in train(*CDKT, *GIVEN, "--from_model", "moved").out
    train(*CDKT, "--output_dir", "a", "--seed", 1, "--overwrite", "true")
    assert "from_model" in refused(*CDKT, *GIVEN)


def test_bad_input_is_explained_and_the_model_is_safe(train, refused):
    train(*CDKT, "--output_dir", "a")
    before = snapshot("a")
    assert "model/ folder" in refused(*CDKT, "--from_model", "a/logs")
    assert "the model to test" in refused(*CDKT, *GIVEN, "--output_dir", "a", "--overwrite", "true")
    assert "takes 16 px" in refused(*CDKT, *GIVEN, "--data.image_size", 32)
    assert "does not apply to the method cdkt" in refused("--config", "gp_eurosat.yaml", *GIVEN)
    assert snapshot("a") == before
    assert not Path("b").exists()


def test_a_head_trains_on_cached_features_and_knows_its_encoder(train, refused, tiny_clip, clip_name):
    args = [*CDKT, "--data.image_size", "null"]
    assert "encoded 360 images" in train(*args, "--backbone", clip_name, "--output_dir", "a").err
    assert load_file("a/model/tensors.safetensors")["predictor.backbone.weight"].abs().max() > 0
    assert "encoded 0 images" in train(*args, *GIVEN).err
    moved = shutil.copytree(tiny_clip, "moved")
    train(*args, *GIVEN, "--backbone", f"open_clip:local-dir:{moved}", "--output_dir", "c")
    assert metrics("a") == metrics("b") == metrics("c")

    file = "moved/open_clip_model.safetensors"
    save_file({key: 2 * tensor for key, tensor in load_file(file).items()}, file)
    assert "are not those" in refused(*args, "--from_model", "a/model", "--backbone", f"open_clip:local-dir:{moved}")
    assert "do not apply to the frozen" in refused(*args, "--backbone", clip_name, "--data.augmentation", "paper")


@pytest.mark.parametrize("method", ["gp_ensemble", "gda"])
def test_a_model_on_frozen_features_is_tested_with_its_own_prompts(method, train, refused, clip_name, every_root):
    train(*ensemble(clip_name), "--method", method, "--output_dir", "a")
    printed = train(*ensemble(clip_name), *GIVEN, "--data.cache_dir", "new", "--data.templates", "['x {}']")
    assert "encoded 48 images" in printed.err
    assert metrics("b") == metrics("a")
    other = ["--data.dataset", "fgvc_aircraft", "--data.root", every_root, "--from_model", "a/model"]
    assert "knows only the classes" in refused(*ensemble(clip_name), *other)


def test_features_of_another_width_are_refused(train, refused):
    arrays = fakes.feature_arrays()
    np.savez("f.npz", **arrays)
    np.savez("narrow.npz", **{key: x[:, :5] if "features" in key else x for key, x in arrays.items()})
    train("-c", "gp_features.yaml", "--data.path", "f.npz", "--output_dir", "a")
    assert "not like those" in refused("-c", "gp_features.yaml", "--data.path", "narrow.npz", *GIVEN)
    train("-c", "gp_features.yaml", "--data.path", "f.npz", *GIVEN)
    assert json.loads(Path("b/metrics.json").read_text())["accuracy"] == metrics("a")["accuracy"]
