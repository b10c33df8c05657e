import pytest
import torch
from pytorch_lightning import Callback, Trainer
from torch.testing import assert_close

from fewshot_gp.methods import CDKT, METHODS, AnomalyMethod
from fewshot_gp.methods.episodic_data import EpisodicDataModule
from tests import commands, fakes

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

GRAPHED = pytest.mark.parametrize(
    ("method", "keys"),
    [
        (CDKT, {"ml_bound": "augmented"}),
        (CDKT, {"ml_bound": "gaussian", "kernel": "matern", "learn_prior_mean": True, "batch_norm": True}),
        (CDKT, {"objective": "pl", "backbone": "resnet10"}),
        (METHODS["protonet"], {}),
    ],
    ids=["ml", "gaussian", "pl", "protonet"],
)


def fit(model, data_root, steps, **options):
    data = EpisodicDataModule(
        "cub", queries=3, image_size=32, augmentation="paper", root=str(data_root), download=False
    )
    options |= {"limit_val_batches": 0, "enable_checkpointing": False, "enable_progress_bar": False}
    Trainer(accelerator="cuda", devices=1, max_steps=steps, **options).fit(model, data)
    return model


@GRAPHED
def test_a_graph_trains_as_plain_steps_do(method, keys, data_root):
    """In float64, since Adam magnifies rounding."""
    plain = method(**keys)
    plain.capturable = False
    models = (
        fit(model, data_root, 4, precision="64-true", accumulate_grad_batches=2) for model in (plain, method(**keys))
    )
    assert_close(*(model.state_dict() for model in models), rtol=1e-5, atol=1e-6)


def test_a_graph_under_bfloat16_sees_each_step_s_weights(data_root):
    gaps = []

    class Compare(Callback):
        def on_before_backward(self, trainer, module, loss):
            with torch.no_grad(), torch.autocast("cuda", torch.bfloat16):
                gaps.append(float(loss - module.batch_loss(*module._graph.inputs)))

    fit(CDKT(lr=0.01), data_root, 5, precision="bf16-mixed", callbacks=Compare())
    assert gaps == pytest.approx([0] * 5, abs=1e-3)


@GRAPHED
def test_a_step_never_waits_for_the_device(method, keys, data_root):
    class ForbidWaiting(Callback):
        def on_train_batch_start(self, trainer, *_):
            torch.cuda.set_sync_debug_mode("error" if 2 <= trainer.global_step < 24 else "default")

    try:
        assert fit(method(**keys), data_root, 25, callbacks=ForbidWaiting()).global_step == 25
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("name", [name for name, method in METHODS.items() if method.data_class is EpisodicDataModule])
def test_every_episodic_method_runs(name, train):
    train(*commands.CDKT, "--method", name, "--trainer.accelerator", "cuda", "--output_dir", "run")
    assert commands.metrics("run")["accuracy"] > 0.1


@pytest.mark.parametrize("name", METHODS)
def test_every_method_runs_with_deterministic_algorithms(name, train, clip_name, dino):
    args = commands.CDKT if METHODS[name].data_class is EpisodicDataModule else commands.ensemble(clip_name)
    if name == "clip_lora":
        args = [*args, "--model.steps", 3]
    elif issubclass(METHODS[name], AnomalyMethod):
        fakes.make_mvtec("bottle")
        args = ["--config", "gp_anomaly.yaml", "--data.path", "bottle", "--data.encoders", f"[{dino}]"]
    elif name == "gp_multi_label":
        fakes.make_spotted("leaves/labels.csv")
        args = commands.own_folder(clip_name, "leaves/labels.csv")
    try:
        train(
            *args,
            "--method",
            name,
            "--trainer.accelerator",
            "cuda",
            "--trainer.deterministic",
            "true",
            "--output_dir",
            "run",
        )
    finally:
        torch.use_deterministic_algorithms(False)
    figures = commands.metrics("run")
    assert (
        next(figures[key] for key in ("accuracy", "auroc", "held_out_mean_average_precision") if key in figures) > 0.1
    )


def test_images_kept_on_the_device_are_those_that_the_host_would_send(data_root, monkeypatch):
    def first_episode():
        data = EpisodicDataModule("cub", rotated_classes=True, image_size=32, root=str(data_root), download=False)
        data.load("cuda")
        items, plans = (part[0].cuda() for part in next(iter(data.train_dataloader())))
        return items.ndim, data.stores.training_inputs(items, plans)

    kept = first_episode()
    monkeypatch.setattr("fewshot_gp.data.episodic.stores._RESIDENT_SHARE", 0)
    sent = first_episode()
    assert (kept[0], sent[0]) == (1, 4)
    assert torch.equal(kept[1], sent[1])
