"""The shipped scripts."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from fewshot_gp import ImageClassifier, grid
from fewshot_gp.cli import main
from tests import fakes
from tests.cluster import DAEMONS, one_node_slurm
from tests.commands import QUICK, ensemble, metrics, wait_until

SLURM = Path(__file__).parents[2] / "slurm"


@pytest.mark.skipif(not all(DAEMONS.values()), reason="needs SLURM and munge, such as Debian's slurm-wlm")
@pytest.mark.slow
def test_an_array_runs_on_a_real_slurm_and_survives_a_requeue(data_root, clip_name, train):
    episodic = dict(zip((key[2:] for key in QUICK[::2]), QUICK[1::2], strict=True))
    blocks = [
        {"configs": "cdkt_cub.yaml", "set": episodic | {"trainer.max_steps": 120, "checkpoint_steps": 5}},
        {"configs": "gp_eurosat.yaml", "shots": [2, 4], "set": {"data.encoders": [clip_name]}},
        {"configs": "gp_eurosat.yaml", "shots": 4, "seeds": 1, "set": {"data.encoders": [clip_name]}},
    ]
    Path("my grid.yaml").write_text(yaml.safe_dump({"blocks": blocks}))
    Path("settings").write_text(
        f"FEWSHOT_PARTITION=work FEWSHOT_GPUS=0 FEWSHOT_CPUS=1\n"
        f"FEWSHOT_SETUP='export PATH={Path(sys.executable).parent}:$PATH "
        "CUDA_VISIBLE_DEVICES= FEWSHOT_GP_PRECISION=float32'"
    )
    shared = ["--data.root", data_root, "--data.cache_dir", "cache", "--report", "false"]
    out = Path("runs/my grid")
    long = out / "cdkt_cub/seed0"
    with one_node_slurm() as run:
        printed = run(SLURM / "submit.sh", "my grid.yaml", "--settings", "settings", *shared)
        array = re.search(r"Job (\d+) runs the tasks 0-2", printed)[1]
        assert "runs the tasks 0, counted from 3" in printed
        Path("my grid.yaml").write_text("Edited while the jobs wait.")
        wait_until(lambda: (long / "checkpoints/last.ckpt").exists() or not run("squeue", "--noheader"))
        run("scancel", "--signal=USR1", f"{array}_0.0")  # What SLURM sends to the step as the time limit nears.
        wait_until(lambda: not run("squeue", "--noheader"), 400)

    log = (out / f"slurm/{array}_0.log").read_text()
    assert re.search("Saved step .*Resuming from .*accuracy", log, re.DOTALL), log
    assert len(list(out.rglob("metrics.json"))) == 4
    table = (out / "report/results.md").read_text()
    seeds = [("1", "cdkt", "1"), ("2", "gp_ensemble", "1"), ("4", "gp_ensemble", "2")]
    assert re.findall(r"\| (\d) \| (\w+) \| (\d) \|", table) == seeds
    assert "Left out" not in table
    cpu = ["--trainer.accelerator", "cpu"]
    train("-c", "cdkt_cub.yaml", *QUICK, "--trainer.max_steps", 120, *cpu, "--output_dir", "unbroken")
    assert metrics(long) == metrics("unbroken")
    train(*ensemble(clip_name), *cpu, "--output_dir", "alone")
    assert metrics(out / "gp_eurosat/4-shot/seed0") == metrics("alone")
    assert "error" not in json.loads((long / "run.json").read_text())


@pytest.mark.skipif(not all(DAEMONS.values()), reason="needs SLURM and munge, such as Debian's slurm-wlm")
@pytest.mark.slow
def test_an_array_of_shards_gives_the_rows_of_one_run(clip_name, predict):
    ImageClassifier(clip_name).fit(fakes.make_swatches("photos", 5)).save("model")
    exported = f"--export=ALL,FEWSHOT_PYTHON={sys.executable},CUDA_VISIBLE_DEVICES=,FEWSHOT_GP_PRECISION=float32"
    with one_node_slurm() as run:
        job = ["predict", "model", "photos", "--out", "parts"]
        run("sbatch", "--array=1-2", "--partition=work", exported, SLURM / "predict_array.sbatch", *job)
        wait_until(lambda: not run("squeue", "--noheader"))
    main(["merge", "parts", "--out", "merged.csv"])
    predict("model", "photos", "--out", "alone.csv", "--no_cache", "--device", "cpu")
    assert Path("merged.csv").read_bytes() == Path("alone.csv").read_bytes()


STAND_IN = """#!/usr/bin/env bash
# Task 0 stops at once on the warning, and task 1 takes a second longer.
trap 'sleep $SLURM_PROCID; touch stopped-$SLURM_PROCID; exit 138' USR1
touch started-$SLURM_PROCID
[[ $SLURM_PROCID$2 != 0fails ]] || exit 1
while :; do sleep 0.1; done
"""


@pytest.mark.skipif(not all(DAEMONS.values()), reason="needs SLURM and munge, such as Debian's slurm-wlm")
@pytest.mark.slow
def test_a_task_that_is_slow_to_stop_finishes_and_only_a_warned_job_is_requeued():
    Path("python").write_text(STAND_IN)
    Path("python").chmod(0o755)
    # With no requeue left, the script says that it would have asked for one.
    options = ["--partition=work", "--ntasks-per-node=2", "--export=ALL,FEWSHOT_PYTHON=./python,FEWSHOT_REQUEUES=0"]
    with one_node_slurm() as run:
        job = run("sbatch", "--parsable", *options, "--output=warned.log", SLURM / "train.sbatch", "works").strip()
        run("sbatch", *options, "--output=failed.log", SLURM / "train.sbatch", "fails")
        wait_until(lambda: len(list(Path().glob("started-*"))) == 2, 60)
        run("scancel", "--signal=USR1", f"{job}.0")
        wait_until(lambda: not run("squeue", "--noheader"), 60)
    assert Path("stopped-1").exists()
    assert "FEWSHOT_REQUEUES is used up" in Path("warned.log").read_text()
    assert "FEWSHOT_REQUEUES" not in Path("failed.log").read_text()


def dry_run(script, *args, **settings):
    environment = os.environ | {f"FEWSHOT_{key}": value for key, value in settings.items()}
    command = [SLURM / script, *args, "--dry-run", "--settings", SLURM / "settings.example.sh"]
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)


def test_the_environment_wins_over_the_settings_file():
    printed = dry_run("multi_node.sh", "--config", "cdkt_cub.yaml", ACCOUNT="mine", GPUS="4").stderr.split()
    assert {"--account=mine", "--partition=gpu", "--nodes=2", "--ntasks-per-node=4", "--gres=gpu:4"} < set(printed)
    assert printed[-3:] == ["fewshot_gp.train", "--config", "cdkt_cub.yaml"]


def test_devices_that_are_not_the_job_s_are_refused():
    args = ["--config", "cdkt_cub.yaml", "--trainer.devices", "4"]
    assert "the job has 2 processes a node" in dry_run("multi_node.sh", *args, GPUS="2").stderr
    assert dry_run("multi_node.sh", *args, GPUS="4").returncode == 0


@pytest.mark.slow
def test_a_dry_run_writes_nothing():
    Path("grid.yaml").write_text("configs: [cdkt_cub.yaml]\nseeds: [0, 1, 2]")
    done = dry_run("submit.sh", "grid.yaml", SETUP="true", PYTHON=sys.executable, AT_ONCE="2")
    assert done.stdout.count("python -m fewshot_gp.train") == 3
    assert {"--array=0-2%2", "--dependency=afterany:JOB", "--partition=cpu"} < set(done.stderr.split())
    assert [path.name for path in Path().iterdir()] == ["grid.yaml"]


def test_a_large_grid_is_split_into_arrays_that_take_turns(capsys):
    Path("grid.yaml").write_text("configs: [cdkt_cub.yaml]\nseeds: [0, 1, 2, 3, 4]")
    # The command runs in this process, which has imported torch already, and a script repeats what it printed.
    args = "grid.yaml --dry_run --array_size=2"
    grid.main(args.split())
    Path("printed").write_text(capsys.readouterr().out)
    Path("python").write_text(f'#!/bin/sh\n[ "$*" = "-m fewshot_gp.grid {args}" ] && cat printed')
    Path("python").chmod(0o755)
    jobs = dry_run("submit.sh", "grid.yaml", SETUP="true", PYTHON="./python", AT_ONCE="2", ARRAY_SIZE="2").stderr
    found = re.findall(r"--array=(\S+) --export=ALL,FEWSHOT_FIRST_TASK=(\d) (--dependency)?", jobs)
    assert found == [("0-1%2", "0", ""), ("0-1%2", "2", "--dependency"), ("0%2", "4", "--dependency")]
    assert "--dependency=afterany:JOB:JOB:JOB" in jobs


def test_a_setup_that_fails_submits_nothing():
    done = dry_run("submit.sh", "grid.yaml", SETUP="false")
    assert (done.returncode, done.stderr) == (1, "")
