import json
from pathlib import Path

import numpy as np
import pytest
import torch
from filelock import FileLock

from fewshot_gp.methods import METHODS, AnomalyMethod
from fewshot_gp.methods.episodic import EpisodicMethod
from fewshot_gp.runs.config_files import read_arguments, shipped_names
from fewshot_gp.runs.csv_log import read_training_logs
from fewshot_gp.saved import SavedModel
from tests import fakes
from tests.commands import CDKT, QUICK, ensemble, metrics, snapshot, table


@pytest.fixture(params=["cdkt", "default", "paper", "linear_probe"])
def either(request, clip_name):
    if request.param == "cdkt":
        return CDKT
    return [
        *ensemble(clip_name),
        "--method" if request.param == "linear_probe" else "--model.recipe",
        request.param,
    ] + ["--model.steps", 10] * (request.param == "paper")


def validations(folder):
    """Step and accuracy of each validation."""
    return {step + 1: x for step, x in read_training_logs(Path(folder, "logs"))["val/accuracy"].items()}


def before_step(monkeypatch, step, action):
    def hook(module, *_):
        if module.global_step == step:
            action(module)

    monkeypatch.setattr(EpisodicMethod, "on_train_batch_start", hook)


# RelationNet needs more than three steps, and the noise on ABML's weights would swamp images of 16 pixels.
QUICK_KEYS = {
    "relationnet": ["--trainer.max_steps", 40],
    "abml": ["--model.spread", 0.001, "--model.kl_weight", 1e-6],
    "clip_lora": ["--model.steps", 20],
}


def method_of(config):
    return read_arguments(["-c", config])[0].content.get("method", "gp_ensemble")


# tests/runs/test_inspection.py runs the others.
@pytest.mark.parametrize("config", [x for x in shipped_names() if not issubclass(METHODS[method_of(x)], AnomalyMethod)])
@pytest.mark.slow
def test_every_shipped_config_writes_a_run_folder(config, train, predict, clip_name, every_root):
    method = method_of(config)
    episodic = issubclass(METHODS[method], EpisodicMethod)
    if episodic:
        args = [*CDKT, "--config", config, *QUICK]
    elif config == "gp_features.yaml":
        np.savez("features.npz", **fakes.feature_arrays())
        args = ["--config", config, "--data.path", "features.npz"]
    else:
        args = ["-c", "gp_eurosat.yaml", "-c", config, "--data.encoders", f"[{clip_name}]"]
        args += [] if config == "demo.yaml" else ["--data.shots", 3]
    if config.endswith("_folder.yaml"):
        args += ["--data.path", every_root / "CUB_200_2011/images" if episodic else fakes.make_swatches("swatches")]
    printed = train(
        *args, *QUICK_KEYS.get(method, []), "--data.root", "own" if config == "demo.yaml" else every_root
    ).out
    (folder,) = Path("runs").iterdir()
    assert {"config.yaml", "run.json", "model", "metrics.json"} < {path.name for path in folder.iterdir()}
    assert (folder / "checkpoints/last.ckpt").is_file()
    assert sorted(path.name for path in (folder / "model").iterdir()) == ["model.json", "tensors.safetensors"]
    values = json.loads((folder / "metrics.json").read_text())
    extra = {"accuracy_ci95", "accuracy_batch_std"} if episodic else {"zero_shot_accuracy"}
    extra |= {"cross_validation_folds"} if config == "gp_folder.yaml" else set()
    calibration = {name + kind for name in ("ece", "mce", "tace", "brier") for kind in ("", "_raw")}
    others = {"accuracy", "nll", "aurc", "set_coverage", "set_size", "abstained", "fit_seconds", "test_seconds"}
    extra |= set() if episodic else {"balanced_accuracy"}
    extra |= {"independent_images"} if config == "gp_folder.yaml" else set()
    accuracies = values.keys() & {"accuracy", "zero_shot_accuracy", "accuracy_answered"}
    extra |= {f"{name}_{end}" for name in accuracies for end in ("low", "high")}
    shifted = {key for key in values if key.startswith("ood/") and config == "gp_pacs.yaml"}
    assert values.keys() - {"accuracy_answered"} - shifted == calibration | others | extra
    assert sum(key.endswith("/accuracy") for key in shifted) == (3 if config == "gp_pacs.yaml" else 0)
    # Chance is 0.2 or 0.25. For the demo it is 0.1, and the tiny encoder knows colours but no digits.
    assert (0.4 if config == "demo.yaml" else 0.7) < values["accuracy"] <= 1
    assert f"{values['accuracy']:.1%}" in printed or f"{values['accuracy']:.2%}" in printed
    if config.startswith("methods/"):
        support = ["--support", fakes.make_swatches("support", 3, 50)] * episodic
        predict(folder / "model", fakes.make_swatches("new", 3), *support, "--out", "out.csv")
        assert sum(row["label"] in row["path"] for row in table("out.csv")) >= 8


def test_every_method_has_an_overlay():
    overlays = {Path(name).stem for name in shipped_names() if name.startswith("methods/")}
    assert overlays == METHODS.keys() - {"cdkt", "gp_ensemble", "gp_anomaly", "gp_multi_label"}


@pytest.mark.slow
def test_the_seed_decides_the_metrics(either, train):
    for folder, seed in [("a", 0), ("b", 0), ("c", 1)]:
        train(*either, "--output_dir", folder, "--seed", seed, "--data.cache_dir", f"cache-{folder}")
    assert metrics("a") == metrics("b") != metrics("c")


@pytest.mark.slow
def test_the_saved_config_repeats_the_run_and_never_overwrites(either, train):
    train(*either, "--output_dir", "a", "--overwrite", "true")
    train("--config", "a/config.yaml", "--output_dir", "b")
    assert metrics("a") == metrics("b")
    assert "already finished" in train("--config", "a/config.yaml").out


def test_the_ensemble_uses_its_prior_and_encodes_once(train, clip_name):
    assert "encoded 112 images" in train(*ensemble(clip_name), "--output_dir", "a").err  # 16 with 3 views, and 48.
    cache = snapshot("default-cache")
    assert "encoded 0 images" in train(*ensemble(clip_name), "--output_dir", "b").err
    assert snapshot("default-cache") == cache
    assert min(metrics("a")["accuracy"], metrics("a")["zero_shot_accuracy"]) > 0.8
    model = SavedModel.load("a/model")
    assert (model.classes, model.text_embeddings.shape) == (list(fakes.COLOURS), (4, 16))


@pytest.mark.slow
def test_test_images_never_reach_the_model(either, train, own_root):
    train(*either, "--output_dir", "a")
    eurosat = json.loads((own_root / "eurosat/split_zhou_EuroSAT.json").read_text())["test"]
    birds = [path for n in range(4, 21, 4) for path in own_root.glob(f"CUB_200_2011/images/{n:03d}.*/*")]
    for number, path in enumerate(birds + [own_root / "eurosat/2750" / row[0] for row in eurosat]):
        fakes.picture(100 + number, 0).save(path)
    train(*either, "--output_dir", "b", "--data.root", own_root)
    assert sorted(snapshot("a/model").values()) == sorted(snapshot("b/model").values())
    assert metrics("b")["accuracy"] < metrics("a")["accuracy"]


def test_a_warning_is_printed_once_and_is_kept_with_the_run(train):
    assert "".join(train(*CDKT, "--output_dir", "a")).count("not comparable") == 1
    assert "".join(train(*CDKT, "--output_dir", "a")).count("not comparable") == 1


def test_a_finished_run_is_never_overwritten_unasked(train, refused):
    train(*CDKT, "--output_dir", "a")
    Path("a/notes.txt").write_text("mine")
    before = snapshot("a")
    assert "already finished" in train(*CDKT, "--output_dir", "a", "--data.root", "elsewhere").out
    assert "seed: 0 there, 1 now" in refused(*CDKT, "--output_dir", "a", "--seed", 1)
    refused(*CDKT, "--output_dir", "a", "--overwrite", "true", "--data.root", "nowhere")
    assert snapshot("a") == before

    train(*CDKT, "--output_dir", "a", "--overwrite", "true", "--seed", 1)
    train(*CDKT, "--output_dir", "b", "--seed", 1)
    assert metrics("a") == metrics("b")
    assert Path("a/notes.txt").read_text() == "mine"


def test_a_folder_that_is_not_a_run_is_left_alone(refused):
    Path("mine/model").mkdir(parents=True)
    assert "not a run folder" in refused(*CDKT, "--output_dir", "mine", "--overwrite", "true")
    assert Path("mine/model").exists()


def test_two_processes_cannot_share_a_folder(refused):
    Path("a").mkdir()
    with FileLock("a/.lock"):
        assert "Another process" in refused(*CDKT, "--output_dir", "a")


@pytest.mark.parametrize(
    ("schedule", "steps"),
    [
        (["--trainer.max_steps", 3], [3]),
        (["--trainer.max_steps", 8], [4, 8]),
        (["--trainer.max_steps", 9], [4, 8, 9]),
        (["--trainer.max_steps", 9, "--trainer.check_val_every_n_epoch", 2], [8, 9]),
        (["--trainer.max_epochs", 3, "--trainer.check_val_every_n_epoch", 2], [8, 12]),
        (["--trainer.max_epochs", 2, "--data.episodes_per_step", 2], [2, 4]),
    ],
)
@pytest.mark.slow
def test_the_last_step_is_validated_and_the_best_is_saved(schedule, steps, train):
    train("-c", "cdkt_cub.yaml", *QUICK, "--data.episodes_per_epoch", 4, *schedule, "--output_dir", "a")
    seen = validations("a")
    assert list(seen) == steps
    best = torch.load("a/checkpoints/best.ckpt", weights_only=True)
    assert best["global_step"] == max(seen, key=seen.get)
    for key, tensor in SavedModel.load("a/model").predictor.state_dict().items():
        assert torch.equal(tensor, best["state_dict"][f"average.{key}"])


def test_a_run_that_failed_after_its_last_step_trains_no_further(train, refused, monkeypatch):
    def full_disk(*_):
        raise OSError("No space left on device")

    train(*CDKT, "--output_dir", "whole")
    with monkeypatch.context() as patch:
        patch.setattr(SavedModel, "save", full_disk)
        assert "No space" in refused(*CDKT, "--output_dir", "broken")
    train(*CDKT, "--output_dir", "broken")
    assert metrics("broken") == metrics("whole")


def test_divergence_stops_the_run_and_keeps_the_last_good_checkpoint(refused, monkeypatch):
    before_step(monkeypatch, 5, lambda module: next(module.predictor.backbone.parameters()).data.fill_(torch.nan))
    message = refused(
        *CDKT, "--checkpoint_steps", 2, "--trainer.max_steps", 9, "--data.episodes_per_epoch", 4, "--output_dir", "a"
    )
    assert "diverged: the loss of step 6 is nan" in message
    assert not Path("a/metrics.json").exists()
    for name in ("best", "last"):
        checkpoint = torch.load(f"a/checkpoints/{name}.ckpt")
        assert checkpoint["global_step"] == 4
        assert all(x.isfinite().all() for x in checkpoint["state_dict"].values())


def test_weights_that_the_last_step_ruined_are_never_saved(refused, monkeypatch):
    def ruin(module, optimizer):
        next(module.predictor.backbone.parameters()).grad.fill_(torch.inf if module.global_step == 2 else 0)

    monkeypatch.setattr(EpisodicMethod, "on_before_optimizer_step", ruin)
    assert "weights are not finite after step 3" in refused(*CDKT, "--output_dir", "a")
    assert not list(Path("a").rglob("*.ckpt"))


@pytest.mark.parametrize(
    "switches",
    [["--model.mean", "clip"], ["--model.objective", "predictive", "--data.shots", 1]],
    ids=["no prior", "nothing to hold out"],
)
def test_a_fit_that_cannot_start_destroys_nothing(switches, train, refused):
    np.savez("f.npz", **{key: x for key, x in fakes.feature_arrays().items() if "prior" not in key})
    args = ["-c", "gp_features.yaml", "--data.path", "f.npz", "--output_dir", "a"]
    train(*args)
    before = snapshot("a")
    assert "needs" in refused(*args, "--overwrite", "true", "--model.recipe", "paper", *switches)
    assert snapshot("a") == before


@pytest.mark.parametrize("precision", ["bf16-mixed", "64-true"])
@pytest.mark.slow
def test_other_precisions_work(either, precision, train):
    train(*either, "--trainer.precision", precision, "--output_dir", "a")
    assert metrics("a")["accuracy"] > 0.4


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_cuda_agrees_with_the_cpu(either, train):
    for accelerator in ("cpu", "cuda"):
        train(
            *either,
            "--trainer.accelerator",
            accelerator,
            "--output_dir",
            accelerator,
            "--data.cache_dir",
            f"c-{accelerator}",
        )
    assert metrics("cuda")["accuracy"] == pytest.approx(metrics("cpu")["accuracy"], abs=0.05)


@pytest.mark.parametrize(
    ("limit", "note"),
    [(["--trainer.max_steps", 1], "cut tuning short"), (["--trainer.limit_test_batches", 1], "limit the test")],
)
def test_a_run_that_lightning_cuts_short_says_so(limit, note, train, clip_name):
    assert note in train(*ensemble(clip_name), *limit).err
    assert note not in train(*ensemble(clip_name)).err
