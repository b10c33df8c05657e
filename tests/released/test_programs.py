"""Programs that were written against release 0.1.0 still run."""

import functools
import importlib
import inspect
import json
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from fewshot_gp.data.encoding import CachedEncoder
from fewshot_gp.data.screening import Screen
from fewshot_gp.inference.embedding import Reader, encode
from fewshot_gp.inference.ensemble_fit import fit_ensemble
from fewshot_gp.inference.labelled import Rows
from fewshot_gp.methods.rivals import method_of
from fewshot_gp.predictors.memory import ProblemSize
from fewshot_gp.rivals import RIVALS

from fewshot_gp import GPEnsembleClassifier
from fewshot_gp._util.former_names import RENAMED
from fewshot_gp.encoders.registry import load_encoder
from fewshot_gp.gp.kernels import spherical_rbf
from tests import fakes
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


def test_former_member_names_are_read_given_and_overridden():
    size = ProblemSize(1, 0, 2, [3], bytes_a_number=8)
    assert (size.bytes_a_number, size._replace(bytes_a_number=2).itemsize) == (8, 2)
    assert spherical_rbf(torch.ones(1), sharpness=3.0) == 1

    calls = []

    class Mine(method_of(rival=RIVALS[0])):
        rival_class = RIVALS[2]

        def adopt(self, model):
            calls.append(model)
            super().adopt(model)

    (method := Mine()).use_model(model := SimpleNamespace(predictor="fitted"))
    assert (calls, method.tested, method.rival.name) == ([model], "fitted", "gda")


def test_the_steps_of_fitting_and_encoding_still_work_alone(clip_name):
    folder, cpu = fakes.make_swatches("own", 2), torch.device("cpu")
    encoder = CachedEncoder(clip_name, load_encoder(clip_name), Path("cache"), cpu, 4, 1)
    new = Rows().new_in(folder, Screen(Path("cache"), 1, False, ""))
    model = fit_ensemble(None, Rows(), new, [encoder], ["{}"], None)
    (batch,) = encode([image.path for image in new], [Reader.of_encoder(encoder.encoder)], cpu, 8)
    torch.testing.assert_close(batch.encoded[0], model.predictor.train.features.encoded[0])
    assert (model.classes, model.templates) == (sorted(fakes.COLOURS), ["{}"])


def test_what_is_replaced_under_a_former_path_is_replaced_where_it_is_used(monkeypatch):
    monkeypatch.setattr("fewshot_gp.predictors.memory.free_bytes", lambda device: 1)
    with pytest.raises(ValueError, match="GiB is free"):
        GPEnsembleClassifier().fit(torch.randn(4, 3), [0, 0, 1, 1])
