"""Programs that were written against release 0.1.0 still run."""

import functools
import importlib
import inspect
import json
import zipfile

import pytest

from fewshot_gp._released.members import RENAMED
from tests.examples import check_example
from tests.released.world import ARCHIVE

NAMES = json.loads(zipfile.Path(ARCHIVE, "expected.json").read_text())["names"]
EXAMPLES = {file.name: file.read_text() for file in zipfile.Path(ARCHIVE, "examples/").iterdir()}


def calls(parameters):
    """The ways in which the release could be called: with all or the fewest arguments, by position or by name."""
    plain = [(name, kind, needed) for name, kind, needed in parameters if not kind.startswith("VAR_")]
    for given in (plain, [x for x in plain if x[2]]):
        for named in (("KEYWORD_ONLY",), ("KEYWORD_ONLY", "POSITIONAL_OR_KEYWORD")):
            by_name = [name for name, kind, _ in given if kind in named and name != "self"]
            yield [None] * (len(given) - len(by_name)), dict.fromkeys(by_name)


@pytest.mark.parametrize("path", NAMES)
def test_a_module_has_its_names_and_they_take_their_arguments(path):
    module = importlib.import_module(path)
    for name, parameters in NAMES[path].items():
        value = functools.reduce(getattr, name.split("."), module)
        for args, keywords in calls(parameters) if parameters else ():
            try:
                translates = hasattr(value, "__wrapped__") or any(hasattr(value, old) for old in RENAMED)
                inspect.signature(value).bind(*args, **{RENAMED.get(k, k) if translates else k: 0 for k in keywords})
            except TypeError as error:
                pytest.fail(f"{path}.{name}: {error}")


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_of_its_manual_runs(name, example_files, many_classes):
    check_example(EXAMPLES[name])
