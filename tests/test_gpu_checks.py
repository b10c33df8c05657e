"""What `scripts/gpu-checks` does with its steps, which a stand-in for Python answers here."""

import os
import re
import subprocess
from pathlib import Path

SCRIPT = Path(__file__).parents[1] / "scripts/gpu-checks"


def gpu_checks(*args, fails="nothing"):
    Path("python").write_text(f'#!/bin/sh\necho "$@"\ncase "$*" in *{fails}*) exit 1;; esac\n')
    Path("python").chmod(0o755)
    environment = os.environ | {"PYTHON": "./python", "PHOTOS": "my photos", "OUT": "out"}
    return subprocess.run([SCRIPT, *args], env=environment, capture_output=True, text=True, check=False)


def test_a_failed_step_stops_no_other_and_fails_the_whole():
    done = gpu_checks("my data", fails="ensemble_speed")
    assert (done.returncode, re.findall(r"(\S+): FAILED", done.stdout), done.stdout.count("passed")) == (
        1,
        ["ensemble"],
        5,
    )
    assert [Path(file).is_file() for file in re.findall(r"^(/.*\.py)", done.stdout, re.M)] == [True] * 5
    assert "--root my data" in Path("out/cdkt-schedule.log").read_text()
    assert gpu_checks("data", "imagenet").returncode == 0


def test_without_a_gpu_or_with_an_unknown_step_nothing_runs():
    assert "CUDA device" in gpu_checks("data", fails="torch").stderr
    assert "no step cdkt." in gpu_checks("data", "tests", "cdkt").stderr
    assert not Path("out").exists()
