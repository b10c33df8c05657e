"""The package as users get it."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.commands import metrics
from tests.hub import require_hub

PROJECT = Path(__file__).parent.parent


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed")
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, PROJECT], check=True)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        wheel.extractall(folder / "site")
    return folder / "site"


def test_the_wheel_holds_every_module_and_config(installed):
    def files(folder, pattern):
        return {path.relative_to(folder) for path in folder.rglob(pattern)}

    for pattern in ("*.py", "*.jinja", "experiments/*.yaml"):
        assert files(installed / "fewshot_gp", pattern) == files(PROJECT / "fewshot_gp", pattern)
    assert files(installed / "fewshot_gp/configs", "*.yaml") == files(PROJECT / "configs", "*.yaml")


@pytest.mark.hub
def test_the_demo_runs_from_the_wheel(installed):
    require_hub("timm/resnet18.a1_in1k")
    environment = os.environ | {"PYTHONPATH": str(installed)}
    command = [sys.executable, "-m", "fewshot_gp.train", "--config", "demo.yaml", "--data.cache_dir", "cache"]
    subprocess.run([*command, "--output_dir", "demo"], env=environment, check=True)
    assert metrics("demo")["accuracy"] >= 0.7
