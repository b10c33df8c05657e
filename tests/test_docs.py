"""The manual's examples run, and its links and keys exist."""

import re
import shlex
from pathlib import Path

import pytest

from fewshot_gp.methods import METHODS
from fewshot_gp.runs.cli import FewShotCLI
from fewshot_gp.runs.keys import keys_of

PROJECT = Path(__file__).parent.parent
PAGES = {path: path.read_text(encoding="utf-8") for path in [PROJECT / "README.md", *sorted(PROJECT.glob("docs/*.md"))]}
TEXT = "\n".join(PAGES.values())


@pytest.mark.parametrize("code", re.findall(r"```python\n(.*?)```", TEXT, re.DOTALL), ids=lambda code: str(len(code)))
def test_a_python_example_fits_a_model(code):
    names = {}
    exec(code, names)
    assert names["model"].score(names["features"], names["labels"]) > 0.75


@pytest.mark.parametrize("line", re.findall(r"^python -m fewshot_gp\.(?:train|prepare) (--config [a-z].*)", TEXT, re.M))
def test_a_command_is_accepted(line):
    line = line.replace("RUN/model", str(PROJECT / "tests/predictors/format_1/cdkt"))
    assert FewShotCLI(shlex.split(line, comments=True)).model.name in METHODS


def test_the_manual_has_every_key_and_no_other():
    real = {key for method in METHODS.values() for key in keys_of(method) if key.startswith(("data.", "model."))}
    assert set(re.findall(r"\b(?:data|model)\.(?!md|json)\w+\b(?!\()", TEXT)) == real


def test_links_lead_somewhere():
    for page, text in PAGES.items():
        for target in re.findall(r"\]\(([^)#]+)", text):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
