"""The manual's examples run, and its links and keys exist."""

import re
import shlex
from pathlib import Path

import pytest

from fewshot_gp.methods import METHODS
from fewshot_gp.runs.cli import FewShotCLI
from fewshot_gp.runs.keys import keys_of
from tests.commands import table
from tests.examples import check_example

PROJECT = Path(__file__).parent.parent
PAGES = {path: path.read_text(encoding="utf-8") for path in [PROJECT / "README.md", *sorted(PROJECT.glob("docs/*.md"))]}
TEXT = "\n".join(PAGES.values())
EXAMPLES = re.findall(r"```python\n(.*?)```", TEXT, re.DOTALL)


@pytest.mark.parametrize("code", EXAMPLES, ids=lambda code: str(len(code)))
def test_a_python_example_runs(code, example_files, many_classes):
    check_example(code)


def test_the_commands_for_one_s_own_images_run(example_files, many_classes, train, predict):
    lines = re.findall(r"^python -m fewshot_gp\.(predict|train) (.*(?:photos|many_classes).*)", TEXT, re.M)
    for name, line in sorted(set(lines), reverse=True):
        quick = ["--trainer.max_steps", 2, "--data.val_episodes", 5, "--data.test_episodes", 5] * ("cdkt" in line)
        args = shlex.split(line, comments=True)
        printed = predict(*args).err if name == "predict" else train(*args, *quick, "--overwrite", "true").out
        assert "Labelled 12 images" in printed or "accuracy" in printed
    assert sum(row["label"] in row["path"] for row in table("predictions.csv")) >= 9


@pytest.mark.parametrize("line", re.findall(r"^python -m fewshot_gp\.(?:train|prepare) (--config [a-z].*)", TEXT, re.M))
def test_a_command_is_accepted(line):
    line = line.replace("RUN/model", str(PROJECT / "tests/format_1/cdkt"))
    assert FewShotCLI(shlex.split(line, comments=True)).model.name in METHODS


def test_the_manual_has_every_key_and_no_other():
    real = {key for method in METHODS.values() for key in keys_of(method) if key.startswith(("data.", "model."))}
    assert set(re.findall(r"(?<!gp\.)(?<!learn\.)\b(?:data|model)\.(?!md|json)\w+\b(?!\()", TEXT)) == real


def test_links_lead_somewhere():
    for page, text in PAGES.items():
        for target in re.findall(r"\]\(([^)#]+)", text):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
