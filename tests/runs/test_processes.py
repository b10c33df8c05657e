"""Several processes: on the CPU through gloo, and on GPUs where there are enough."""

import json
import signal
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist
from pytorch_lightning import Trainer

from fewshot_gp._util import ranks
from fewshot_gp.methods.base import Method
from fewshot_gp.methods.data import Batches
from fewshot_gp.runs.processes import unless_started_by_srun
from tests.commands import QUICK, ensemble, metrics
from tests.nccl import refusing_host_tensors

EPISODIC = ["-c", "cdkt_cub.yaml", *QUICK, "--data.cache_dir", "cache", "--data.episodes_per_epoch", 6]
TWO_GPUS = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
ONE_TASK = {"SLURM_NTASKS": "1", "SLURM_NTASKS_PER_NODE": "1", "SLURM_NNODES": "1", "SLURM_JOB_NAME": "job"}
ONE_TASK |= {"SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_NODEID": "0"}
ACCELERATORS = pytest.mark.parametrize("accelerator", ["cpu", pytest.param("cuda", marks=TWO_GPUS)])


@pytest.fixture(autouse=True)
def _as_strict_as_nccl():
    with refusing_host_tensors():
        yield


def on(devices, accelerator="cpu"):
    return ["--trainer.accelerator", accelerator, "--trainer.devices", devices]


def weights(folder):
    """Without batch norm's statistics, which follow the first process's episodes."""
    state = torch.load(f"{folder}/checkpoints/last.ckpt", map_location="cpu")["state_dict"]
    return {key: x for key, x in state.items() if "running_" not in key and "batches_tracked" not in key}


def others():
    return [child for child in psutil.Process().children() if "fewshot_gp.train" in child.cmdline()]


@pytest.mark.parametrize("count", [1, 2, 3, 8])
@pytest.mark.parametrize("length", [0, 1, 5, 6])
def test_shares_hold_every_item_once(count, length, monkeypatch):
    monkeypatch.setattr(ranks, "count", lambda: count)
    batches, parts = [], []
    for rank in range(count):
        monkeypatch.setattr(ranks, "rank", lambda rank=rank: rank)
        batches.append(list(Batches(length, int).own_share()))
        parts += range(length)[ranks.share(length)]
    assert len({len(own) for own in batches}) == 1
    assert sorted(n for own in batches for n in own if n is not None) == parts == list(range(length))


def test_the_strict_back_end_refuses_a_host_tensor(tmp_path):
    dist.init_process_group("gloo", (tmp_path / "meeting").as_uri(), world_size=1, rank=0)
    try:
        for collective in (dist.all_reduce, lambda x: dist.broadcast(x, 0), lambda x: dist.all_gather([x + 0], x)):
            with pytest.raises(RuntimeError, match="device type cpu"):
                collective(torch.ones(2))
        dist.all_reduce(torch.ones(2), group=dist.new_group(backend="gloo"))
    finally:
        dist.destroy_process_group()


@ACCELERATORS
@pytest.mark.slow
def test_two_processes_train_on_the_episodes_of_one_and_test_as_one_does(accelerator, train, data_root):
    outliers = data_root / "eurosat/2750"
    args = [*EPISODIC, "--trainer.max_epochs", 2, "--data.test_episodes", 301, "--data.ood_paths", f"[{outliers}]"]
    args += ["--trainer.precision", "64-true"]  # Adam magnifies float32's rounding.
    train(*args, *on(2, accelerator), "--output_dir", "two", "--report", "true")
    train(*args, *on(1, accelerator), "--output_dir", "one", "--data.episodes_per_step", 2)
    torch.testing.assert_close(weights("two"), weights("one"), rtol=0, atol=1e-7)
    task = json.loads(Path("two/run.json").read_text())["task"]
    assert (task["training_episodes"], task["episodes_per_step"]) == (12, 2)
    assert [path.name for path in Path("two/logs").iterdir()] == ["version_0"]

    train(*args, *on(1, accelerator), "--output_dir", "alone", "--from_model", "two/model")
    assert metrics("alone") == pytest.approx(metrics("two"), abs=1e-6)
    assert "already finished" in train(*args, *on(1, accelerator), "--output_dir", "two").out
    assert not others()


@ACCELERATORS
@pytest.mark.slow
def test_a_whole_ensemble_run_matches(accelerator, train, clip_name, own_root, monkeypatch):
    """In a SLURM job of one task, where the run must start its second process itself."""
    for name, value in ONE_TASK.items():
        monkeypatch.setenv(name, value)
    ranks_seen = []
    monkeypatch.setattr(Method, "on_test_start", lambda _: ranks_seen.append(ranks.count()))
    file = own_root / "eurosat/split_zhou_EuroSAT.json"
    split = json.loads(file.read_text())
    file.write_text(json.dumps(split | {"test": split["test"][:-1]}))
    args = [*ensemble(clip_name), "--data.root", own_root]
    for devices in (1, 2):
        printed = train(*args, *on(devices, accelerator), "--output_dir", devices, "--data.cache_dir", f"c{devices}")
        assert "encoded 111 images" in printed.err
    assert ranks_seen == [1, 2]
    assert metrics("2") == pytest.approx(metrics("1"), abs=1e-6)
    curves = [json.loads(Path(name, "curves.json").read_text()) for name in "12"]
    assert sum(curves[1]["reliability"][0]) == 47
    assert curves[0]["mistakes"] == curves[1]["mistakes"]


@pytest.mark.slow
def test_a_signal_to_one_process_saves_all_and_the_run_keeps_its_steps(train, monkeypatch):
    """With MAML, whose inner gradients must not be averaged over the processes."""
    args = [*EPISODIC, "--method", "maml", "--trainer.max_epochs", 2, "--trainer.precision", "64-true"]
    args += ["--data.val_episodes", 2, "--data.test_episodes", 2]

    def signal_the_other(module, *_):
        if module.global_step == 1:
            others()[0].send_signal(signal.SIGUSR1)

    with monkeypatch.context() as patch:
        patch.setattr(Method, "on_train_batch_start", signal_the_other)
        with pytest.raises(SystemExit, match="138"):
            train(*args, *on(2), "--output_dir", "broken")
    assert torch.load("broken/checkpoints/last.ckpt")["global_step"] == 2
    train(*args, *on(1), "--output_dir", "broken")
    train(*args, *on(1), "--output_dir", "whole", "--data.episodes_per_step", 2)
    torch.testing.assert_close(weights("broken"), weights("whole"), rtol=0, atol=1e-7)


@pytest.mark.slow
def test_an_error_in_the_second_process_is_printed_by_the_first(refused, clip_name, own_root):
    last = json.loads((own_root / "eurosat/split_zhou_EuroSAT.json").read_text())["test"][-1][0]
    (own_root / "eurosat/2750" / last).write_text("not an image")
    assert last in refused(*ensemble(clip_name), "--data.root", own_root, *on(2), "--data.cache_dir", "cache")
    assert not others()


@pytest.mark.slow
def test_a_killed_process_ends_the_run(refused, monkeypatch):
    monkeypatch.setattr(Method, "on_train_batch_start", lambda *_: others()[0].kill())
    assert "Process 1 of this run ended with status -9" in refused(*EPISODIC, *on(2), "--output_dir", "a")
    assert not Path("a/metrics.json").exists()


@pytest.mark.parametrize(
    ("job", "by_srun"),
    [
        ({}, False),
        ({"SLURM_NTASKS": "4", "SLURM_NTASKS_PER_NODE": "4", "ENVIRONMENT": "BATCH"}, False),
        ({"SLURM_NTASKS": "4", "SLURM_NTASKS_PER_NODE": "4", "ENVIRONMENT": "BATCH", "SLURM_STEP_ID": "0"}, True),
    ],
    ids=["one task", "a batch script without srun", "srun"],
)
def test_a_run_under_slurm_has_a_process_for_each_device(job, by_srun, monkeypatch):
    for name, value in (ONE_TASK | job).items():
        monkeypatch.setenv(name, value)
    with unless_started_by_srun():
        strategy = Trainer(accelerator="cpu", devices=4, logger=False).strategy
    assert (strategy.world_size, strategy.cluster_environment.creates_processes_externally) == (4, by_srun)


def test_a_job_with_fewer_tasks_than_devices_is_refused(refused, monkeypatch):
    for name, value in (ONE_TASK | {"SLURM_NTASKS": "2", "SLURM_NTASKS_PER_NODE": "4"}).items():
        monkeypatch.setenv(name, value)
    assert "ask for 4 processes, but the job has 2" in refused(*EPISODIC, *on(4))


def test_episodes_are_shared_evenly_or_not_at_all(data_root, monkeypatch, caplog):
    from fewshot_gp.methods.episodic_data import EpisodicDataModule

    def data(**keys):
        return EpisodicDataModule("cub", queries=3, image_size=16, root=str(data_root), download=False, **keys)

    loaded = data()
    loaded.load()
    monkeypatch.setattr(ranks, "count", lambda: 8)
    monkeypatch.setattr(ranks, "rank", lambda: 0)
    assert len(loaded.train_dataloader()) == 12
    assert "96 of its 100" in caplog.text
    with pytest.raises(ValueError, match="is 4, which 8 processes cannot share"):
        data(episodes_per_step=4).load()
    with pytest.raises(ValueError, match="began with"):
        loaded.load_state_dict({"episodes_seen": 2, "episodes_per_step": 2})
