"""However a run is stopped, it ends as an unbroken one does."""

import errno
import os
import resource
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch

from fewshot_gp.methods.base import Method
from fewshot_gp.runs.csv_log import CSVLog, read_training_logs
from tests import fakes
from tests.commands import CDKT, QUICK, metrics, snapshot, wait_until

pytestmark = pytest.mark.slow

EPISODIC = ["-c", "cdkt_cub.yaml", *QUICK, "--data.episodes_per_epoch", 3]
FEATURES = ["-c", "gp_features.yaml", "--data.path", "f.npz"]
SEVEN = [*EPISODIC, "--trainer.max_steps", 7]


def assert_same(broken, whole):
    assert metrics(broken) == metrics(whole)
    assert sorted(snapshot(f"{broken}/model").values()) == sorted(snapshot(f"{whole}/model").values())
    first, second = (torch.load(f"{name}/checkpoints/last.ckpt") for name in (broken, whole))
    assert first["global_step"] == second["global_step"]
    torch.testing.assert_close(first["state_dict"], second["state_dict"], rtol=0, atol=0)


@pytest.fixture
def stopped(train, monkeypatch):
    """Runs until a signal, sent during each step from `step` on. Returns whether it was stopped."""

    def call(*args, step=0, number=signal.SIGTERM):
        def hook(module, *_):
            if module.global_step >= step:
                signal.raise_signal(number)

        with monkeypatch.context() as patch:
            patch.setattr(Method, "on_train_batch_start", hook)
            try:
                train(*args)
            except SystemExit as error:
                status = error.code
            else:
                return False
        assert status == 128 + number
        return True

    return call


@pytest.mark.parametrize(
    "args",
    [
        SEVEN,
        [*EPISODIC, "--trainer.max_epochs", 2],
        [*EPISODIC, "--trainer.max_epochs", 3, "--trainer.check_val_every_n_epoch", 2],
        [*EPISODIC, "--trainer.max_epochs", 2, "--trainer.val_check_interval", 2],
        [*EPISODIC, "--trainer.max_epochs", 2, "--trainer.accumulate_grad_batches", 2],
        [*EPISODIC, "--trainer.max_steps", 4, "--trainer.limit_val_batches", 0],
        [*FEATURES],
        [*FEATURES, "--model.recipe", "paper", "--model.steps", 4],
        [*FEATURES, "--method", "linear_probe"],
    ],
    ids=["steps", "epochs", "rare validation", "mid-epoch", "accumulated", "none", "ensemble", "paper", "probe"],
)
def test_a_run_stopped_after_every_single_step_ends_the_same(args, train, stopped):
    np.savez("f.npz", **fakes.feature_arrays())
    args = [*args, "--trainer.log_every_n_steps", 1]
    train(*args, "--output_dir", "whole")
    steps = torch.load("whole/checkpoints/last.ckpt")["global_step"]
    for step in range(1, steps + 1):
        assert stopped(*args, "--output_dir", "broken")
        assert torch.load("broken/checkpoints/last.ckpt")["global_step"] == step
        assert not Path("broken/metrics.json").exists()
    assert not stopped(*args, "--output_dir", "broken")
    assert_same("broken", "whole")
    assert read_training_logs(Path("broken/logs")) == read_training_logs(Path("whole/logs"))


@pytest.mark.parametrize("method", ["abml", "ls_gibbs", "baseline_pp"])
def test_baselines_that_draw_numbers_or_minibatches_resume_exactly(method, train, stopped):
    args = [*CDKT, "--method", method, "--data.val_episodes", 2, "--data.test_episodes", 2]
    train(*args, "--output_dir", "whole")
    assert stopped(*args, "--output_dir", "broken", step=1)
    train(*args, "--output_dir", "broken")
    assert_same("broken", "whole")


def test_a_run_with_muon_resumes_exactly(train, stopped):
    args = [*SEVEN, "--model.muon_lr", 0.03]
    train(*args, "--output_dir", "whole")
    assert stopped(*args, "--output_dir", "broken", step=4)
    train(*args, "--output_dir", "broken")
    assert_same("broken", "whole")


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGINT])
def test_other_signals_save_too_and_other_settings_are_refused(number, stopped, refused):
    before = signal.getsignal(number)
    assert stopped(*SEVEN, "--output_dir", "a", step=1, number=number)
    assert torch.load("a/checkpoints/last.ckpt")["global_step"] == 2
    assert signal.getsignal(number) is before
    assert "an unfinished run with other settings:\n  seed: 0 there, 1 now" in refused(
        *SEVEN, "--output_dir", "a", "--seed", 1
    )


def test_a_signal_during_the_test_never_leaves_a_finished_run(train, monkeypatch):
    train(*CDKT, "--output_dir", "whole")
    with monkeypatch.context() as patch:
        patch.setattr(Method, "on_test_batch_start", lambda *_: signal.raise_signal(signal.SIGTERM))
        with pytest.raises(SystemExit, match="143"):
            train(*CDKT, "--output_dir", "broken")
    assert not Path("broken/metrics.json").exists()
    train(*CDKT, "--output_dir", "broken")
    assert_same("broken", "whole")


def test_dropout_and_a_moved_folder_change_nothing(train, stopped, monkeypatch):
    def network(channels):
        return torch.nn.Sequential(torch.nn.Conv2d(channels, 4, 8, 8), torch.nn.Dropout(0.5), torch.nn.Flatten())

    monkeypatch.setattr("fewshot_gp.encoders.backbones.BACKBONES", {"conv4": network})
    train(*SEVEN, "--output_dir", "whole")
    assert stopped(*SEVEN, "--output_dir", "here", step=3)
    Path("here").rename("there")
    train(*SEVEN, "--output_dir", "there")
    assert_same("there", "whole")


def test_sigkill_in_mid_epoch(train, data_root):
    args = ["-c", "cdkt_cub.yaml", *QUICK, "--trainer.max_steps", 60, "--checkpoint_steps", 7]
    args += ["--data.episodes_per_epoch", 25, "--data.root", data_root, "--data.cache_dir", "cache"]
    command = [sys.executable, "-m", "fewshot_gp.train", *map(str, args), "--output_dir", "broken"]
    with subprocess.Popen(command) as process:
        try:
            wait_until(lambda: Path("broken/checkpoints/previous.ckpt").exists() or process.poll() is not None)
        finally:
            process.kill()
    assert process.returncode == -signal.SIGKILL
    Path(f"broken/checkpoints/.{'0' * 32}.partial").write_bytes(b"half a checkpoint")
    assert "Resuming" in train(*args, "--output_dir", "broken").err
    train(*args, "--output_dir", "whole")
    assert_same("broken", "whole")
    assert not list(Path("broken").rglob("*.partial"))


def flipped(content):
    middle = content.index(b"/data/3") + 200
    return content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]


@pytest.mark.parametrize(
    ("names", "damage", "used"),
    [
        (["last"], lambda content: content[:-100], "previous"),
        (["last"], flipped, "previous"),
        (["last", "previous"], lambda content: b"", "best"),
        (["best"], lambda content: bytes(len(content)), "last"),
        (["last", "previous", "best"], lambda content: b"text", None),
    ],
    ids=["cut short", "one bit", "two", "the best", "all"],
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(names, damage, used, train, stopped):
    train(*SEVEN, "--output_dir", "whole")
    assert stopped(*SEVEN, "--output_dir", "broken", "--checkpoint_steps", 2, step=4)
    for path in (Path(f"broken/checkpoints/{name}.ckpt") for name in names):
        path.write_bytes(damage(path.read_bytes()))
    printed = train(*SEVEN, "--output_dir", "broken").err
    assert ("last.ckpt is damaged" in printed) == ("last" in names)
    assert (f"Resuming from broken/checkpoints/{used}.ckpt" if used else "starts again") in printed
    assert_same("broken", "whole")


def test_another_program_s_requeue_checkpoint_is_never_loaded(refused):
    Path("shared").mkdir()
    Path("shared/hpc_ckpt_1.ckpt").touch()
    assert "hpc_ckpt_1" in refused(*CDKT, "--trainer.default_root_dir", "shared")


@contextmanager
def room_for(size):
    """The system itself refuses to let any file grow past `size` bytes."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize(("size", "file"), [(100, "run.json"), (100_000, ".ckpt")])
def test_a_full_disk_is_named_and_loses_nothing(size, file, train, stopped, refused):
    train(*SEVEN, "--output_dir", "whole")
    assert stopped(*SEVEN, "--output_dir", "broken", step=3)
    before = snapshot("broken/checkpoints")
    with room_for(size):
        message = refused(*SEVEN, "--output_dir", "broken")
    assert f"{file}). Free some disk space" in message
    assert snapshot("broken/checkpoints") == before
    train(*SEVEN, "--output_dir", "broken")
    assert_same("broken", "whole")


def test_a_full_cache_is_named_and_left_clean(refused):
    with room_for(10_000):
        assert ".npy). Free some disk space" in refused(*CDKT, "--data.cache_dir", "cache")
    assert not any(snapshot("cache").values())


def test_a_full_disk_never_costs_logged_rows():
    logger = CSVLog(Path("logs"))
    for step in range(50):
        logger.log_metrics({"train/loss": 1.25}, step)
    logger.save()
    logger.log_metrics({"val/accuracy": 0.5}, 50)
    with room_for(100), pytest.raises(OSError, match=r"metrics\.csv"):
        logger.save()
    assert read_training_logs(Path("logs")) == {"train/loss": dict.fromkeys(range(50), 1.25)}


@pytest.mark.parametrize("number", [errno.EACCES, errno.EROFS])
def test_an_unwritable_folder_is_named(number, refused, monkeypatch):
    """Permissions do not bind root, who runs these tests in containers."""
    make = os.mkdir

    def mkdir(path, *args):
        if "locked" in str(path):
            raise OSError(number, os.strerror(number), str(path))
        make(path, *args)

    monkeypatch.setattr("os.mkdir", mkdir)
    assert "(locked/run). Check its permissions" in refused(*CDKT, "--output_dir", "locked/run")
