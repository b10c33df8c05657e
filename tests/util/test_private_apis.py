"""Each fails when torch or Lightning changes the private name behind it."""

import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.cli import LightningCLI
from pytorch_lightning.demos.boring_classes import BoringModel
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import fewshot_gp.runs.config
from fewshot_gp._util import private_apis, ranks

QUIET = {"accelerator": "cpu", "logger": False, "enable_checkpointing": False, "enable_progress_bar": False}


def test_lists_of_tensors_are_scaled_and_moved():
    first, second = ([torch.randn(3), torch.randn(2, 2)] for _ in range(2))
    assert_close(list(private_apis.scale_each(first, torch.tensor(2.0))), [2 * x for x in first])
    expected = [x.lerp(y, 0.25) for x, y in zip(first, second, strict=True)]
    private_apis.move_each_towards(first, second, 0.25)
    assert_close(first, expected)


@pytest.mark.skipif(not Path("/proc/cpuinfo").exists(), reason="needs Linux's list of instructions")
def test_bfloat16_is_what_the_system_reports():
    assert private_apis.cpu_has_bfloat16() is ("avx512_bf16" in Path("/proc/cpuinfo").read_text())


@pytest.mark.skipif(not Path("/proc/cpuinfo").exists(), reason="needs Linux's list of instructions")
def test_matrix_units_are_what_the_system_reports():
    assert private_apis.cpu_has_matrix_units() is ("amx_tile" in Path("/proc/cpuinfo").read_text())


def test_the_first_training_batch_can_be_seen_during_setup():
    class Peeking(BoringModel):
        def setup(self, stage):
            self.first = private_apis.first_training_batch(self.trainer)

    batches = [torch.randn(2, 32), torch.randn(2, 32)]
    model = Peeking()
    Trainer(max_steps=1, limit_val_batches=0, **QUIET).fit(model, torch.utils.data.DataLoader(batches, None))
    assert_close(model.first, batches[0])


def test_a_communication_hook_is_seen(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        ddp = DistributedDataParallel(torch.nn.Linear(1, 1))
        assert not private_apis.has_communication_hook(ddp)
        ddp.register_comm_hook(None, ranks.average_gradients)
        assert private_apis.has_communication_hook(ddp)
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize(
    ("keys", "plain"), [({}, True), ({"strategy": "ddp_spawn"}, False), ({"sync_batchnorm": True}, False)]
)
def test_plain_ddp_is_told_from_others(keys, plain):
    assert private_apis.is_plain_ddp(Trainer(**QUIET, devices=2, **{"strategy": "ddp"} | keys).strategy) is plain


@pytest.mark.parametrize("left_alone", [False, True])
def test_lightning_s_signal_handlers_stay_out(left_alone):
    seen = []

    class Watcher(Callback):
        def on_train_start(self, *_):
            seen.append(signal.getsignal(signal.SIGTERM))

    trainer = Trainer(**QUIET, max_steps=1, limit_val_batches=0, callbacks=Watcher(), enable_model_summary=False)
    if left_alone:
        private_apis.leave_signals_alone(trainer)
    before = signal.getsignal(signal.SIGTERM)
    trainer.fit(BoringModel())
    assert (seen == [before]) is left_alone


@pytest.mark.parametrize("bases", [(), (private_apis.WithoutSeeding,)])
def test_lightning_s_command_line_does_not_seed(bases, monkeypatch):
    monkeypatch.setattr("sys.argv", ["any"])
    monkeypatch.setattr("os.environ", {})
    torch.manual_seed(5)
    type("CLI", (*bases, LightningCLI), {})(
        BoringModel, run=False, args=[], seed_everything_default=1, trainer_defaults=QUIET
    )
    assert torch.initial_seed() == (5 if bases else 1)


def test_the_first_fit_does_not_import_the_compiler():
    code = "import sys, numpy, fewshot_gp; fewshot_gp.GPEnsembleClassifier().fit(numpy.eye(6), [0, 1] * 3)"
    subprocess.run([sys.executable, "-c", code + "; assert 'torch._dynamo' not in sys.modules"], check=True)


def test_the_antialiased_resizes_are_those_of_interpolate():
    image = torch.rand(1, 1, 9, 7)
    for mode, resize in zip(("bilinear", "bicubic"), private_apis.antialiased_resizes(), strict=True):
        expected = torch.nn.functional.interpolate(image, [4, 3], mode=mode, antialias=True)
        assert torch.equal(resize(image, [4, 3], False, None), expected)


def test_no_other_file_reaches_into_another_library():
    """ruff's SLF001 finds private attributes. This finds private imports, and overridden private methods."""
    for file in Path(fewshot_gp.__file__).parent.rglob("*.py"):
        assert not re.search(
            r"^\s*(from|import) (torch|pytorch_lightning|lightning)\S*[. ](import )?_", file.read_text(), re.M
        )
    for owner in (fewshot_gp.runs.config.RunConfig, *fewshot_gp.methods.METHODS.values()):
        ours = [
            x for x in owner.__mro__ if x.__module__.startswith("fewshot_gp") and x is not private_apis.WithoutSeeding
        ]
        theirs = [x for x in owner.__mro__ if x.__module__.startswith(("torch", "pytorch_lightning", "lightning"))]
        first, second = ({k for x in side for k in vars(x) if re.match("_(?!_|abc_)", k)} for side in (ours, theirs))
        assert not first & second
