"""Running a manual's Python example, and undoing what it registers."""

import runpy
import sys
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest
from torchmetrics import Metric

from fewshot_gp import Answer, Explanation, GPEnsembleClassifier, MultiLabelAnswer, Shares, plugins
from fewshot_gp._util import discovery
from fewshot_gp.api.inspection.answers import Inspection
from fewshot_gp.methods import METHODS
from fewshot_gp.models.predictor import PREDICTORS
from tests.commands import metrics


@contextmanager
def as_in_a_new_process():
    """Whatever is registered inside, or imported from the working folder, is forgotten afterwards."""
    names = "BASE_KERNELS", "LOADERS", "BACKBONES", "EPISODIC_SETS", "ADAPTATION_SETS", "_OWNERS"
    baselines = list(plugins.BASELINES)
    with ExitStack() as stack:
        for table in (METHODS, PREDICTORS, *(getattr(plugins, name) for name in names)):
            stack.enter_context(patch.dict(table))
        stack.enter_context(patch.object(discovery, "_begun", set()))
        stack.enter_context(patch.object(sys, "path", list(sys.path)))
        here, before = str(Path.cwd()), set(sys.modules)
        try:
            yield
        finally:
            plugins.BASELINES[:] = baselines
            for name in sys.modules.keys() - before:
                if str(vars(sys.modules[name]).get("__file__")).startswith(here):
                    del sys.modules[name]


def check_example(code):
    """Run an example beside the `example_files`, and check every result that it leaves. It must leave at least one."""
    if "learn2learn" in code:
        pytest.importorskip("learn2learn", reason="docs/data.md says how to install learn2learn")
    Path("script.py").write_text(code, encoding="utf-8")
    with as_in_a_new_process():
        names = runpy.run_path("script.py", run_name="script")

    checks = []
    if "main(" in code:
        checks.append(partial(_check_runs, code.count("main(")))
    for value in names.values():
        if isinstance(value, list) and value and isinstance(value[0], Answer):
            checks.append(partial(_check_answers, value))
        elif isinstance(value, list) and value and isinstance(value[0], Inspection):
            checks.append(partial(_check_inspections, value))
        elif isinstance(value, list) and value and isinstance(value[0], MultiLabelAnswer):
            checks.append(partial(_check_labels, value))
        elif isinstance(value, Shares):
            checks.append(partial(_check_shares, value))
        elif isinstance(value, Explanation):
            checks.append(partial(_check_explanation, value))
        elif isinstance(value, GPEnsembleClassifier):
            checks.append(partial(_check_estimator, value, names))
        elif isinstance(value, Metric):
            checks.append(partial(_check_metric, value))
    assert checks, "The example leaves no run, list of answers, explanation, estimator or metric to check."
    for check in checks:
        check()


def _check_inspections(answers):
    good, stained = ([x.score for x in answers if kind in Path(x.path).parent.name] for kind in ("good", "stained"))
    assert max(good) < min(stained)


def _check_labels(answers):
    """The last three bits of an example image's number say whether it has each colour."""
    colours = list(enumerate(("blue", "green", "red")))
    right = [(name in x.labels) == bool(int(Path(x.path).stem) >> bit & 1) for x in answers for bit, name in colours]
    assert sum(right) >= 0.85 * len(right)


def _check_shares(found):
    assert ((found.low <= 0.25) & (found.high >= 0.25)).all()


def _check_runs(count):
    accuracies = [metrics(run)["accuracy"] for run in Path("runs").iterdir()]
    assert len(accuracies) == count
    assert min(accuracies) > 0.5


def _check_answers(answers):
    """Each example image lies in a folder that is named for its class."""
    right = [answer.label == Path(answer.path).parent.name for answer in answers]
    assert len(right) == len(list(Path("new_photos").glob("*/*")))
    assert sum(right) >= 0.75 * len(right)


def _check_explanation(explanation):
    most_for, most_against = explanation.examples[0], explanation.examples[-1]
    assert most_for.weight > 0 > most_against.weight
    assert most_for.label == explanation.label


def _check_metric(metric):
    assert metric.update_called
    assert metric.compute().isfinite().all()


def _check_estimator(model, names):
    labels = names["truth"] if "truth" in names else names["labels"]
    assert model.score(names["features"], labels) > 0.75
