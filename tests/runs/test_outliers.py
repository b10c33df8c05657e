import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.metrics import roc_auc_score

from fewshot_gp import GPEnsembleClassifier
from fewshot_gp.data.outliers import match_classes
from tests import fakes
from tests.commands import CDKT, ensemble, metrics, own_folder, snapshot

FEATURES = ["--config", "gp_features.yaml", "--data.path", "features.npz"]


def strangers(rows=30):
    return {
        f"test_features_{name}": torch.randn(rows, width).numpy() for name, width in zip("ab", (12, 40), strict=True)
    }


def outliers(folder, name):
    return {key.split("/")[-1]: x for key, x in metrics(folder).items() if key.startswith(f"ood/{name}/")}


def test_the_figures_are_those_of_the_saved_model_and_change_no_other(train):
    arrays, far = fakes.feature_arrays(), strangers() | {"test_prior": np.zeros((30, 3))}
    np.savez("features.npz", **arrays)
    np.savez("far.npz", **far)
    train(*FEATURES, "--output_dir", "plain")
    assert "far: AUROC" in train(*FEATURES, "--data.ood_paths", "[far.npz, features.npz]", "--output_dir", "run").out
    assert metrics("plain").items() < metrics("run").items()

    model, truth = GPEnsembleClassifier.load("run/model"), [0] * 60 + [1] * 30
    rows = [np.concatenate([part[f"test_features_{name}"] for part in (arrays, far)]) for name in "ab"]
    prior, found = np.concatenate([arrays["test_prior"], far["test_prior"]]), outliers("run", "far")
    assert found["auroc_variance"] == pytest.approx(roc_auc_score(truth, model.predict_variance(rows)))
    assert found["auroc_confidence"] == pytest.approx(roc_auc_score(truth, -model.predict_proba(rows, prior).max(1)))
    assert found["abstained"] == pytest.approx(model.predict_abstain(rows, prior)[60:].mean())
    assert (found["matched"], "accuracy" in found) == (0, False)
    same = outliers("run", "features")
    assert (same["auroc_variance"], same["accuracy"]) == pytest.approx((0.5, metrics("run")["accuracy"]))


def test_a_folder_s_classes_are_matched_by_name(train, clip_name):
    for number in range(3):
        fakes.save(fakes.swatch("red", number), Path(f"a/mixed/RED/deeper/{number}.png"))
        fakes.save(fakes.picture(1, number), Path(f"a/mixed/pattern/{number}.png"))
    fakes.save(fakes.picture(2, 0), Path("b/mixed/loose.png"))
    train(*ensemble(clip_name), "--method", "gda", "--data.ood_paths", "[a/mixed, b/mixed/]", "--output_dir", "run")
    found = outliers("run", "mixed")
    assert (found["matched"], found["accuracy"], outliers("run", "mixed-2")["matched"]) == (0.5, 1, 0)
    assert "ece" not in outliers("run", "mixed-2")
    assert "auroc_variance" not in found


def test_a_shifted_imagenet_scores_as_in_a_run_of_its_own(train, clip_name, every_root):
    args = ["--data.encoders", f"[{clip_name}]", "--data.shots", 2, "--data.root", every_root]
    listed = f"[imagenet_v2, imagenet_a, {every_root / 'imagenet-sketch' / 'images'}]"
    train("-c", "gp_imagenet.yaml", *args, "--data.ood_paths", listed, "--output_dir", "all")
    for name, stage in [("v2", "imagenet_v2"), ("a", "imagenet_a"), ("sketch", "images")]:
        train("-c", f"gp_imagenet_{name}.yaml", *args, "--output_dir", name)
        assert outliers("all", stage)["accuracy"] == metrics(name)["accuracy"]


def test_outliers_replace_the_queries_of_test_episodes(train):
    fakes.save(Image.new("RGB", (20, 20), "white"), Path("blank/0.png"))
    train(*CDKT, "--output_dir", "plain")
    train(*CDKT, "--from_model", "plain/model", "--data.ood_paths", "[blank, omniglot]", "--output_dir", "run")
    assert metrics("plain").items() < metrics("run").items()
    assert outliers("run", "blank")["auroc_variance"] > 0.8
    assert sum(json.loads(Path("run/curves.json").read_text())["ood/omniglot/confidence"]) == 10 * 3


def test_a_name_that_two_classes_share_matches_neither():
    classes, folders = ["missile", "missile", "Sea lion"], ["n1", "n2", "n3"]
    assert match_classes(["missile", "n2", "sea_lion", "cat"], classes, folders) == [-1, 1, 2, -1]
    assert match_classes(classes, classes) == [0, 1, 2]


def test_bad_outliers_are_refused_before_anything_is_written(refused, clip_name):
    np.savez("features.npz", **fakes.feature_arrays())
    np.savez("no_prior.npz", **strangers())
    np.savez("narrow.npz", **strangers() | {"test_features_a": np.ones((30, 2)), "test_prior": np.zeros((30, 3))})
    Path("empty").mkdir()
    for args, entry, message in [
        (FEATURES, "imagenet_v3", "Did you mean imagenet_v2"),
        (FEATURES, "empty", "has no encoder for the images"),
        (FEATURES, "no_prior.npz", "test_prior must hold"),
        (FEATURES, "narrow.npz", "has 2 columns"),
        (ensemble(clip_name), "features.npz", "are missing"),
        (CDKT, "empty", "holds no images"),
        (CDKT, "features.npz", "Give a folder"),
    ]:
        assert message in refused(*args, "--data.ood_paths", f"[{entry}]")
    assert not Path("runs").exists()


@pytest.mark.parametrize("keys", [[], ["--model.recipe", "paper"], ["--method", "linear_probe"]], ids=str)
def test_shuffled_test_labels_leave_the_model_unchanged(keys, train):
    arrays = fakes.feature_arrays(validation=True)
    for name, labels in [("true", arrays["test_labels"]), ("shuffled", arrays["test_labels"][torch.randperm(60)])]:
        np.savez("features.npz", **arrays | {"test_labels": labels})
        train(*FEATURES, *keys, "--output_dir", name)
    assert sorted(snapshot("true/model").values()) == sorted(snapshot("shuffled/model").values())
    assert metrics("true")["accuracy"] > 0.9 > 0.6 > metrics("shuffled")["accuracy"]


def test_the_policy_is_stored_and_applied(train):
    np.savez("features.npz", **fakes.feature_arrays())
    train(*FEATURES, "--coverage", 0.5, "--abstain_rate", 0, "--output_dir", "run")
    policy = json.loads(Path("run/model/model.json").read_text())["policy"]
    assert policy == {"coverage": 0.5, "abstain_rate": 0, "max_error": None}
    assert (metrics("run")["abstained"], metrics("run")["set_size"]) == (0, 1)


def test_the_test_images_as_a_shifted_set_have_the_test_s_calibration_error(train, clip_name):
    photos, shifted = fakes.make_swatches("photos", 3), Path("shifted")
    for number, colour in enumerate(fakes.COLOURS):
        for name in (colour, "red"):  # Some labels are wrong, so that the error is not 0.
            fakes.save(fakes.swatch(colour, 500 + 2 * number + (name == colour)), shifted / name / f"{colour}.png")
    keys = ["--data.test_path", shifted, "--data.ood_paths", "[shifted]", "--output_dir", "run"]
    train(*own_folder(clip_name, photos), *keys)
    assert outliers("run", "shifted")["ece"] == pytest.approx(metrics("run")["ece"])
    assert metrics("run")["ece"] > 0.1
