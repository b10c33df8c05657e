"""Running a manual's Python example, and checking what it made."""

import runpy
from pathlib import Path
from unittest.mock import patch

import pytest

from fewshot_gp.data.episodic.sets import EPISODIC_SETS
from fewshot_gp.encoders.registry import LOADERS
from fewshot_gp.gp.deep_kernels import BASE_KERNELS
from fewshot_gp.methods import METHODS
from tests.commands import metrics


def check_example(code):
    if "learn2learn" in code:
        pytest.importorskip("learn2learn", reason="the README says how to install learn2learn")
    Path("script.py").write_text(code)
    with patch.dict(METHODS), patch.dict(BASE_KERNELS), patch.dict(LOADERS), patch.dict(EPISODIC_SETS):
        names = runpy.run_path("script.py", run_name="script")
    if "main(" in code:
        assert [metrics(run)["accuracy"] > 0.5 for run in Path("runs").iterdir()] == [True] * code.count("main(")
    elif "answers" in names:
        assert sum(answer.label in answer.path for answer in names["answers"]) >= 9
    else:
        assert names["model"].score(names["features"], names["labels"]) > 0.75
