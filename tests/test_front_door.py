import os
import subprocess
import sys
from pathlib import Path

import pytest

from fewshot_gp import __version__, cli
from fewshot_gp.runs.console import COMMANDS


def test_help_lists_every_command_and_imports_no_large_library():
    done = subprocess.run([sys.executable, "-X", "importtime", "-m", "fewshot_gp"], capture_output=True, text=True)
    assert done.returncode == 0
    assert all(f"\n    {name}" in done.stdout for name in COMMANDS)
    assert not {"torch", "numpy", "yaml"} & {line.split()[-1] for line in done.stderr.splitlines()}


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_has_its_own_help_and_takes_plugins(name, capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main([name, "--help"])
    printed = capsys.readouterr().out
    assert f"usage: fewshot-gp {name}" in printed
    assert "--plugins FILE_OR_MODULE" in printed


@pytest.mark.parametrize(("args", "status", "text"), [(["--version"], "0", __version__), (["trian"], "2", "train")])
def test_other_first_words(args, status, text, capsys):
    with pytest.raises(SystemExit, match=status):
        cli.main(args)
    assert text in "".join(capsys.readouterr())


def test_the_slurm_scripts_are_copied_ready_to_run_and_over_nothing(capsys):
    cli.main(["slurm"])
    assert os.access("slurm/submit.sh", os.X_OK)
    Path("slurm/submit.sh").write_text("mine")
    with pytest.raises(SystemExit, match="1"):
        cli.main(["slurm"])
    assert ("exists already" in capsys.readouterr().err, Path("slurm/submit.sh").read_text()) == (True, "mine")
