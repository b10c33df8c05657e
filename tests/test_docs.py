"""The manual's examples run, and its links and keys exist."""

import re
import runpy
import shlex
from pathlib import Path
from unittest.mock import patch

import pytest

from fewshot_gp.data.episodic_sets import EPISODIC_SETS
from fewshot_gp.encoders import from_open_clip
from fewshot_gp.encoders.registry import LOADERS
from fewshot_gp.gp.deep_kernels import BASE_KERNELS
from fewshot_gp.methods import METHODS
from fewshot_gp.runs.cli import FewShotCLI
from fewshot_gp.runs.keys import keys_of
from tests import fakes
from tests.commands import metrics, table

PROJECT = Path(__file__).parent.parent
PAGES = {path: path.read_text(encoding="utf-8") for path in [PROJECT / "README.md", *sorted(PROJECT.glob("docs/*.md"))]}
TEXT = "\n".join(PAGES.values())
EXAMPLES = re.findall(r"```python\n(.*?)```", TEXT, re.DOTALL)


@pytest.fixture
def photos(tiny_clip, monkeypatch):
    """The files that the examples name, with the tiny CLIP in place of any pre-trained weights."""
    encoder = from_open_clip.load(f"local-dir:{tiny_clip}")
    for loader in ("from_open_clip.load", "from_open_clip.load_image_tower", "from_transformers.load"):
        monkeypatch.setattr(f"fewshot_gp.encoders.{loader}", lambda name: encoder)
    fakes.make_swatches("photos")
    fakes.make_swatches("new_photos", 3, 20)
    for number in range(3):
        fakes.save(fakes.picture(0, number), Path(f"more/herons/{number}.png"))


@pytest.fixture
def many_classes():
    for label in range(15):
        for number in range(5):
            fakes.save(fakes.picture(label, number), Path(f"many_classes/{label}/{number}.png"))


@pytest.mark.parametrize("code", [x for x in EXAMPLES if "main(" in x], ids=lambda code: str(len(code)))
def test_a_script_finishes_its_runs(code, many_classes, data_root):
    if "learn2learn" in code:
        pytest.importorskip("learn2learn", reason="the README says how to install learn2learn")
    Path("data").symlink_to(data_root)
    Path("script.py").write_text(code)
    with patch.dict(METHODS), patch.dict(BASE_KERNELS), patch.dict(LOADERS), patch.dict(EPISODIC_SETS):
        runpy.run_path("script.py", run_name="script")
    assert [metrics(run)["accuracy"] > 0.5 for run in Path("runs").iterdir()] == [True] * code.count("main(")


@pytest.mark.parametrize("code", [x for x in EXAMPLES if "main(" not in x], ids=lambda code: str(len(code)))
def test_a_python_example_fits_a_model(code, photos):
    names = {}
    exec(code, names)
    if "answers" in names:
        assert sum(answer.label in answer.path for answer in names["answers"]) >= 9
    else:
        assert names["model"].score(names["features"], names["labels"]) > 0.75


def test_the_commands_for_one_s_own_images_run(photos, many_classes, train, predict):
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
