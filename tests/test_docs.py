"""The manual's examples run, its links and keys exist, and its API reference is complete."""

import doctest
import importlib
import re
import runpy
import shlex
from pathlib import Path

import pytest

from fewshot_gp import __version__, cli
from fewshot_gp.methods import METHODS
from fewshot_gp.runs.config import RunConfig
from fewshot_gp.runs.keys import keys_of
from tests.commands import metrics, table
from tests.examples import check_example

PROJECT = Path(__file__).parent.parent
PAGES = {path: path.read_text(encoding="utf-8") for path in [PROJECT / "README.md", *sorted(PROJECT.glob("docs/*.md"))]}
TEXT = "\n".join(PAGES.values())
TUTORIAL = PROJECT / "docs/tutorial-photos.md"
LIGHTNING = PROJECT / "docs/lightning.md"
CONTRIBUTING = PROJECT / "docs/contributing.md"

# The tutorial's steps depend on one another, and so run in one test. The Lightning page has tests of its own.
EXAMPLES = {
    f"{page.stem}-{number}": code
    for page, text in PAGES.items()
    if page not in (TUTORIAL, LIGHTNING)
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", text, re.DOTALL))
}
PLUGINS = [name for name, code in EXAMPLES.items() if "register_" in code]


@pytest.mark.parametrize("name", [name for name in EXAMPLES if name not in PLUGINS])
def test_a_python_example_runs(name, example_files):
    """The plugin is run by its own tests."""
    check_example(EXAMPLES[name])


def test_the_examples_in_docstrings_give_what_they_show():
    sources = [path for path in sorted(PROJECT.glob("fewshot_gp/**/*.py")) if ">>> " in path.read_text("utf-8")]
    assert len(sources) > 10
    for path in sources:
        name = ".".join(path.relative_to(PROJECT).with_suffix("").parts).removesuffix(".__init__")
        # A class that an example defines must count as a user's, and not as one of the package's own.
        results = doctest.testmod(importlib.import_module(name), extraglobs={"__name__": "example"}, verbose=False)
        assert results.attempted, f"No example in {name} was run."
        assert not results.failed, f"An example in {name} failed. The captured output shows which."


def test_the_commands_for_one_s_own_images_run(example_files, many_classes, train, predict, tables):
    Path("my_parts.py").write_text(next(EXAMPLES[name] for name in PLUGINS if name.startswith("extending")))
    labels = "".join(f"{path.as_posix()},{path.parent.name}\n" for path in sorted(Path("photos").glob("*/*")))
    Path("photos-labels.csv").write_text("path,label\n" + labels)
    text = "\n".join(text for page, text in PAGES.items() if page != TUTORIAL)

    def commands(name):
        lines = re.findall(rf"^fewshot-gp {name} (.*(?:photos|many_classes|my_parts).*)", text, re.MULTILINE)
        return sorted({tuple(shlex.split(line, comments=True)) for line in lines})

    for number, args in enumerate(commands("train")):
        options = ["--overwrite", "true"]
        if "--output_dir" in args:
            folder = args[args.index("--output_dir") + 1]
        else:
            folder = f"unnamed-{number}"
            options += ["--output_dir", folder]
        if any("cdkt" in arg for arg in args):
            options += ["--trainer.max_steps", 2, "--data.val_episodes", 5, "--data.test_episodes", 5]
        train(*args, *options)
        assert metrics(folder)["accuracy"] > 0.6, args  # Chance is at most 0.25.

    new_photos = sorted(path.as_posix() for path in Path("new_photos").glob("*/*"))
    for args in commands("predict"):
        predict(*args)
        if "answers.html" in args:
            page = Path("answers.html").read_text(encoding="utf-8")
            assert [path for path in new_photos if path not in page] == []
            continue
        if "predictions.csv" not in args:
            predict(*args, "--out", "predictions.csv")
        rows = table("predictions.csv")
        assert sorted(Path(row["path"]).as_posix() for row in rows) == new_photos, args
        assert sum(row["label"] == Path(row["path"]).parent.name for row in rows) >= 9, args
        assert all(0.25 <= float(row["confidence"]) <= 1 for row in rows), args


@pytest.mark.slow
def test_the_tutorial_for_practitioners_runs_from_start_to_finish(example_files, monkeypatch):
    Path("tutorial").mkdir()
    monkeypatch.chdir("tutorial")  # It starts in an empty folder, and needs only the fixture's tiny encoder.
    served = []
    monkeypatch.setattr("fewshot_gp.labelling.command._serve", lambda session, listener: served.append(session))
    names = {}
    for language, code in re.findall(r"```(python|sh)\n(.*?)```", PAGES[TUTORIAL], re.DOTALL):
        if language == "python":
            Path("step.py").write_text(code)
            names |= runpy.run_path("step.py")
            continue
        for line in code.splitlines():
            program, command, *args = shlex.split(line, comments=True)
            if program == "pip":
                continue
            assert program == "fewshot-gp"
            if command == "label":
                args += ["--port", "0"]
            if command in ("train", "evaluate") and "run" not in args:
                args += ["--report", "false"]  # Drawing a report is slow, so only the first run has one.
            cli.main([command, *args])

    assert len(served) == 1
    assert Path("run/report.html").exists()
    assert Path("answers.html").exists()
    assert "fixed" in Path("comparison.html").read_text(encoding="utf-8")
    first = metrics("run")
    assert first["accuracy_low"] < first["accuracy"] < first["accuracy_high"]

    corrected = table("predictions.csv")
    assert len(corrected) == 100
    assert 30 < sum(row["checked"] == "x" for row in corrected) < 100  # Chance is 10.
    assert len(names["model"].examples) == 150
    assert 0.3 < metrics("before")["accuracy"] < metrics("after")["accuracy"]

    answer = next(answer for answer in names["answers"] if Path(answer.path).name == "15.png")
    assert names["classes"][names["probabilities"].argmax()] == answer.label
    assert names["probabilities"].max() == pytest.approx(answer.confidence, abs=0.01)


JOINED_LINES = re.sub(r"\\\n +", "", TEXT)  # A long command continues after a backslash.


@pytest.mark.parametrize("line", re.findall(r"^fewshot-gp (?:train|prepare) (--config [a-z].*)", JOINED_LINES, re.M))
def test_a_command_is_accepted(line):
    line = line.replace("RUN/model", str(PROJECT / "tests/format_1/cdkt"))
    line = line.replace(" benchmarks/", f" {PROJECT}/benchmarks/")
    assert RunConfig(shlex.split(line, comments=True)).model.name in METHODS


def keys_named_on(page):
    """Python code is left out, and so is a name that is called or ends in an underscore: those are attributes."""
    prose = re.sub(r"```py(?:thon)?\n.*?```", "", PAGES[page], flags=re.DOTALL)
    keys = set(re.findall(r"(?<![\w.])(?:data|model)\.(?!(?:md|json|onnx|py)\b)\w+\b(?<!_)(?!\()", prose))
    if page in (LIGHTNING, CONTRIBUTING):
        keys -= {"model.keep_best", "model.results", "model.best", "data.classes"}
    return keys


def test_the_manual_has_every_key_and_no_other():
    real = {key for method in METHODS.values() for key in keys_of(method) if key.startswith(("data.", "model."))}
    assert {key for page in PAGES for key in keys_named_on(page)} == real


@pytest.mark.parametrize("module", ["fewshot_gp", "fewshot_gp.plugins", "fewshot_gp.evaluation", "fewshot_gp.methods"])
def test_the_api_reference_has_every_public_name(module):
    listed = [path.rpartition(".") for path in re.findall(r"^::: (\S+)", TEXT, re.MULTILINE)]
    documented = [getattr(importlib.import_module(parent), name) for parent, _, name in listed]
    public = importlib.import_module(module)
    names = [name for name in public.__all__ if name != "__version__"]
    assert [name for name in names if not any(getattr(public, name) is item for item in documented)] == []


def test_the_citation_has_the_package_s_version():
    assert f"\nversion: {__version__}\n" in (PROJECT / "CITATION.cff").read_text(encoding="utf-8")


def test_links_lead_somewhere():
    for page, text in PAGES.items():
        for target, anchor in re.findall(r"\]\((?!https://)([^)#]*)#?([^)]*)\)", text):
            file = (page.parent / target).resolve() if target else page
            assert file.exists(), f"{page.name} links to {target}"
            titles = re.findall(r"^#+ (.*)", PAGES.get(file, ""), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
            assert not anchor or anchors.count(anchor) == 1, f"{page.name} links to {target}#{anchor}"


def test_the_files_of_the_package_that_it_names_exist():
    named = re.findall(r"`(?:fewshot_gp/)?((?:\w+/)+\w+\.py|models/[\w/]*)`", TEXT)
    assert len(named) > 10
    assert [x for x in named if not any((PROJECT / top / x).exists() for top in (".", "fewshot_gp"))] == []
