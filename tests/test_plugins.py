"""Parts from outside the package, in every command."""

import doctest
import inspect
import json
import math
import re
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import yaml

from fewshot_gp import ImageClassifier, cli, methods, plugins
from fewshot_gp.errors import FewShotError
from fewshot_gp.methods import CDKT as CDKTMethod
from fewshot_gp.methods import METHODS
from fewshot_gp.models.baselines import TipAdapter
from fewshot_gp.models.baselines.frozen.scores import LinearPredictor, joined
from tests import fakes
from tests.commands import metrics, table
from tests.examples import as_in_a_new_process

MANUAL = (Path(__file__).parents[1] / "docs/extending.md").read_text()
PLUGIN = re.search(r"```python\n(.*?)```", MANUAL, re.DOTALL)[1]
QUICK = ["--data.dataset", "digit_classes", "--data.root", "data", "--data.ways", "3", "--data.queries", "3"]
QUICK += ["--data.val_episodes", "6", "--data.test_episodes", "6", "--trainer.max_steps", "2", "--report", "false"]
OWN_METHOD = ["--method", "nearest_l1", "--backbone", "pixels:4", *QUICK]
ON_PIXELS = ["--config", "gp_folder.yaml", "--data.path", "own", "--data.encoders", "[pixels:2]"]
OWN_KERNEL = [*ON_PIXELS, "--model.kernel", "rational"]
OWN_FROZEN = [*ON_PIXELS, "--method", "ridge_probe"]
WITH_PLUGIN = ["--plugins", "my parts/my_parts.py"]


@pytest.fixture(autouse=True)
def _plugin(tables):
    Path("my parts").mkdir()
    Path("my parts/my_parts.py").write_text(PLUGIN)
    fakes.make_swatches("own", 3)
    fakes.make_swatches("new", 2, 20)


def install(name="mine", value="my_parts", monkeypatch=None):
    """As pip leaves a package with an entry point."""
    (folder := Path(f"my parts/{name}-1.0.dist-info")).mkdir()
    (folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
    (folder / "entry_points.txt").write_text(f"[fewshot_gp.plugins]\n{name} = {value}\n")
    monkeypatch.syspath_prepend(folder.parent.absolute())


@pytest.mark.parametrize("way", ["file", "module", "config", "list", "entry point"])
def test_a_method_trains_and_predicts_however_it_is_found(way, train, predict, monkeypatch):
    given = {"file": "my parts/my_parts.py", "module": "my_parts", "list": "['my parts/my_parts.py']"}.get(way)
    flags = ["--plugins", given] * bool(given)
    if way == "module":
        monkeypatch.syspath_prepend(Path("my parts").absolute())
    if way == "entry point":
        install(monkeypatch=monkeypatch)
    Path("mine.yaml").write_text("plugins: my parts/my_parts.py\n" if way == "config" else "seed: 0")
    with as_in_a_new_process():
        train("--config", "mine.yaml", *OWN_METHOD, *flags, "--output_dir", "run")
    with as_in_a_new_process():
        assert "already finished" in train("--config", "run/config.yaml", "--data.root", "data").out
    with as_in_a_new_process():
        flags = ["--plugins", "my parts/my_parts.py"] if way == "config" else flags
        predict("run", "new", "--support", "own", "--out", "answers.csv", *flags)
    assert sum(row["label"] in row["path"] for row in table("answers.csv")) >= 6


@pytest.mark.parametrize(
    ("args", "needs"), [(OWN_METHOD, "needs the method nearest_l1"), (OWN_KERNEL, "Unknown kernel 'rational'")]
)
def test_a_model_whose_plugin_is_missing_says_what_it_needs_and_runs_nothing(args, needs, train, predict, refused):
    with as_in_a_new_process():
        train(*args, "--plugins", "my parts/my_parts.py", "--output_dir", "run")
    Path("my parts/my_parts.py").write_text("open('ran', 'w')")
    assert re.search(f"{needs}.*--plugins", predict("run", "new", fails=True).err)
    with pytest.raises(FewShotError, match=needs):
        ImageClassifier.load("run")
    assert "--plugins" in refused(*args, "--from_model", "run/model")
    assert not Path("ran").exists()


def test_the_run_keeps_its_identity_wherever_the_plugin_lies(train):
    train(*OWN_KERNEL, "--plugins", "my parts/my_parts.py", "--output_dir", "run")
    assert "plugins" not in json.loads(Path("run/run.json").read_text())["identity"]


@pytest.mark.parametrize("name", ["train", "prepare", "predict", "report", "dashboard", "slurm"])
def test_a_plugin_that_fails_is_named_with_its_line(name, capsys):
    Path("bad.py").write_text("\n1 / 0\n")
    args = {"predict": ["run", "new"], "report": ["run"], "dashboard": ["me"]}.get(name, [])
    with pytest.raises(SystemExit, match="1"):
        cli.main([name, *args, "--plugins", "bad.py"])
    assert re.search(r"plugin bad\.py: ZeroDivisionError.*bad\.py, line 2", capsys.readouterr().err)


@pytest.mark.parametrize(
    ("given", "message"),
    [(["absent.py"], "no plugin file absent.py"), (["absent"], "No module named 'absent'"), ([], "--plugins needs")],
)
def test_a_plugin_that_is_not_there_is_named(given, message, refused):
    assert message in refused("--config", "demo.yaml", "--plugins", *given)


def test_an_installed_plugin_that_fails_stops_no_other(train, monkeypatch):
    Path("my parts/by_call.py").write_text("def register():\n    import my_parts\n")
    install("broken", "absent", monkeypatch)
    install("mine", "by_call:register", monkeypatch)
    assert "plugin broken failed" in train(*OWN_KERNEL).err


def test_a_name_never_changes_hands_but_a_part_may_come_again():
    def define(own_name):
        @dataclass
        class Mine(plugins.FrozenBaseline):
            name = own_name

            def start(self, problem, setting):
                raise NotImplementedError

        return Mine

    shipped = list(METHODS)
    for _ in range(2):
        latest = plugins.register_method(define("mine"))
    assert [x for x in plugins.BASELINES if x.name == "mine"] == [latest]
    cosine = plugins.BASE_KERNELS["cosine"]
    for call in (
        *(lambda name=name: plugins.register_method(define(name)) for name in (*shipped, "my method")),
        *(lambda name=name: plugins.register_encoder(name, print) for name in ("timm", "clip_rn50", "a:b")),
        lambda: plugins.register_method(int),
        lambda: plugins.register_kernel("cosine", cosine),
        lambda: plugins.register_kernel("mine", cosine()),
        lambda: plugins.register_backbone("conv4", print),
        lambda: plugins.register_dataset("cub", plugins.EPISODIC_SETS["omniglot"]),
        lambda: plugins.register_dataset("mine", "a folder"),
    ):
        with pytest.raises(FewShotError):
            call()


def test_a_lightning_module_a_backbone_and_a_k_shot_set_register_too(train, clip_name):
    @plugins.register_method
    class Warmer(CDKTMethod):
        name = "warmer"

        def __init__(self, backbone: str, heat: float = 1.0) -> None:
            super().__init__(backbone, temperature=heat)

    plugins.register_backbone(
        "linear", lambda channels: torch.nn.Sequential(torch.nn.Conv2d(channels, 2, 4, 4), torch.nn.Flatten())
    )
    train(
        *("--method", "warmer", "--model.heat", 0.7, "--backbone", "linear", "--output_dir", "run"),
        *("--plugins", "my parts/my_parts.py", *QUICK),
    )
    assert (METHODS["warmer"], json.loads(Path("run/model/model.json").read_text())["method"]) == (Warmer, "warmer")
    assert ImageClassifier.load("run").model.saved.predictor.temperature == 0.7

    places = plugins.Source("eurosat/2750"), plugins.Source("eurosat/split_zhou_EuroSAT.json")
    plugins.register_dataset("land", plugins.AdaptationSet("Land", *places, "{}", None, None))
    args = ["--method", "gp_ensemble", "--data.dataset", "land", "--data.encoders", f"[{clip_name}]"]
    assert "gp_ensemble on Land" in train(*args).out


@pytest.mark.parametrize("value", [0.0, -0.5])
@pytest.mark.parametrize(("args", "key"), [(OWN_METHOD, "scale"), (OWN_FROZEN, "ridge")], ids=["episodic", "frozen"])
def test_an_own_key_may_be_zero_or_negative_in_a_whole_run(args, key, value, train):
    train(*args, *WITH_PLUGIN, f"--model.{key}", value, "--output_dir", "run")
    assert yaml.safe_load(Path("run/config.yaml").read_text())["model"][key] == value
    ImageClassifier.load("run")


def test_the_manual_s_frozen_baseline_uses_its_key_and_predicts_in_a_new_process(train, predict):
    for ridge in (1, 100):
        with as_in_a_new_process():
            train(*OWN_FROZEN, *WITH_PLUGIN, "--model.ridge", ridge, "--output_dir", f"run{ridge}")
    predict("run1", "new", "--out", "answers.csv", *WITH_PLUGIN)
    assert sum(row["label"] in row["path"] for row in table("answers.csv")) >= 6
    weak, strong = (ImageClassifier.load(run).model.saved.predictor.weight.norm() for run in ("run1", "run100"))
    assert strong < weak / 2


def test_a_frozen_baseline_has_its_own_keys_with_their_help_and_no_others(train, refused, capsys):
    with pytest.raises(SystemExit, match="0"):
        train(*OWN_FROZEN, *WITH_PLUGIN, "--help")
    printed = " ".join(capsys.readouterr().out.split())
    assert set(re.findall(r"--model\.(\w+)", printed)) == {"ridge"}
    assert "0 gives ordinary least squares" in printed
    assert "model.lr does not apply" in refused(*OWN_FROZEN, *WITH_PLUGIN, "--model.lr", 0.1)


ANY_VALUES = [0, -1, 0.0, -2.5, math.inf, (), (0.0, -1.0), [], None, False, ""]


class Unfitted(plugins.FrozenBaseline):
    def start(self, problem, setting):
        raise NotImplementedError


@pytest.mark.parametrize("base", [plugins.Keys, plugins.InnerKeys, plugins.KernelKeys, TipAdapter])
def test_a_key_that_is_added_to_shipped_ones_takes_any_value(base):
    @dataclass
    class Mine(base):
        reg: object = 1.0

    assert [Mine(reg=value).reg for value in ANY_VALUES] == ANY_VALUES


@pytest.mark.parametrize("key", ["reg", "lr", "weight_decay", "epochs"])
def test_a_frozen_baseline_s_keys_take_any_value_however_they_are_declared(key):
    declared = {"__annotations__": {key: object}, key: 1.0}
    with_class = type("WithClass", (Unfitted,), {"keys_class": dataclass(type("Mine", (plugins.Keys,), declared))})
    with_fields = dataclass(type("WithFields", (Unfitted,), declared))
    for baseline in (with_class, with_fields):
        assert list(inspect.signature(baseline.keys_from()).parameters) == [key]
    assert [getattr(with_class(**{key: value}).keys, key) for value in ANY_VALUES] == ANY_VALUES
    assert [getattr(with_fields(**{key: value}), key) for value in ANY_VALUES] == ANY_VALUES


def test_a_frozen_baseline_may_have_no_keys():
    assert not inspect.signature(Unfitted.keys_from()).parameters
    assert Unfitted().settings() == [None]


@pytest.mark.parametrize("baseline", list(plugins.BASELINES), ids=lambda baseline: baseline.name)
def test_a_shipped_key_refuses_what_is_not_positive_also_in_a_plugin_s_subclass(baseline):
    shipped = baseline.keys_from()
    extended = dataclass(type("Mine", (shipped,), {"__annotations__": {"reg": float}, "reg": 0.0}))
    for key, parameter in inspect.signature(shipped).parameters.items():
        if key in ("weight_decay", "average_steps") or not re.search("int|float", str(parameter.annotation)):
            continue
        several = isinstance(parameter.default, tuple)
        for keys_class in (shipped, extended):
            for bad in (0, -1.0, math.inf, math.nan):
                with pytest.raises(FewShotError, match=f"^model.{key} must be a number above 0, but it is {bad}.$"):
                    keys_class(**{key: (1.0, bad) if several else bad})
            if several:
                with pytest.raises(FewShotError, match=f"model.{key} is empty"):
                    keys_class(**{key: ()})


def test_a_plugin_s_own_check_of_its_keys_is_run():
    @dataclass
    class Checked(plugins.Keys):
        reg: float = 0.0

        def __post_init__(self):
            super().__post_init__()
            if self.reg > 1:
                raise plugins.FewShotError("reg is too large.")

    with pytest.raises(FewShotError, match="reg is too large"):
        type("Mine", (Unfitted,), {"keys_class": Checked})(reg=2)


def test_a_frozen_baseline_that_is_a_dataclass_takes_its_fields_as_keys(train):
    @plugins.register_method
    @dataclass
    class Shifted(plugins.FrozenBaseline):
        name = "shifted"

        shift: float = 1.0

        def start(self, problem, setting):
            return LinearPredictor(joined(problem.train.features).T @ problem.train.one_hot(), torch.tensor(self.shift))

    train(*ON_PIXELS, *WITH_PLUGIN, "--method", "shifted", "--model.shift", -2, "--output_dir", "run")
    assert ImageClassifier.load("run").model.saved.predictor.bias == -2


def test_a_frozen_baseline_with_keys_in_two_places_is_refused():
    @dataclass
    class Both(Unfitted):
        name = "both"
        keys_class = dataclass(type("Mine", (plugins.Keys,), {}))

    with pytest.raises(FewShotError, match="on the keys class alone"):
        plugins.register_method(Both)


def test_every_class_that_the_manual_names_for_plugins_is_exported():
    text = MANUAL.partition("## Working on the package")[0]
    named = {*re.findall(r"`([A-Z][a-z]\w+)`", text), *re.findall(r"\bplugins\.(\w+)", text)}
    assert set(plugins.__all__) <= set(vars(plugins))
    # The LightningModules are exported elsewhere, so that importing `plugins` does not load Lightning.
    assert named - {"RidgeProbe", "Polynomial"} <= {*plugins.__all__, *methods.__all__}
    assert {"Adapting", "MinibatchBaseline", "DeepKernelBaseline", "FewShotError", "Tasks", "ImageSet"} <= named


def test_the_exports_need_no_lightning():
    code = "import sys; from fewshot_gp.plugins import *; sys.exit('pytorch_lightning' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    "base", ["EpisodicBaseline", "Adapting", "MinibatchBaseline", "DeepKernelBaseline", "FrozenBaseline"]
)
def test_a_base_class_s_example_trains_with_the_exports_alone(base, train):
    names = {"plugins": plugins, "torch": torch, "dataclass": dataclass, "__name__": __name__}
    for documented in (plugins.ScorePredictor, getattr(plugins, base)):
        exec(textwrap.dedent(re.search(r"```python\n(.*?) *```", documented.__doc__, re.DOTALL)[1]), names)
    method = plugins.BASELINES[-1]
    assert method.__base__ is getattr(plugins, base)
    data = ON_PIXELS if base == "FrozenBaseline" else ["--backbone", "pixels:4", *QUICK]
    train(*data, *WITH_PLUGIN, "--method", method.name, "--output_dir", "run")
    assert json.loads(Path("run/model/model.json").read_text())["method"] == method.name


@pytest.mark.parametrize("name", ["Keys", "InnerKeys", "KernelKeys", "Problem"])
def test_a_docstring_s_example_runs(name):
    documented = getattr(plugins, name)
    example = doctest.DocTestParser().get_doctest(documented.__doc__, {name: documented}, name, None, None)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert (failed, attempted > 0) == (0, True)


@pytest.mark.slow
def test_other_processes_get_the_plugins(capsys):
    """A grid's worker and its run's second process, a scheduler's task, and `predict` without Lightning."""
    keys = dict(zip((key[2:] for key in OWN_METHOD[::2]), OWN_METHOD[1::2], strict=True))
    grid = {"configs": ["cdkt_cub.yaml"], "set": keys | {"trainer.accelerator": "cpu", "trainer.devices": 2}}
    Path("grid.yaml").write_text(yaml.safe_dump(grid))
    args = ["grid", "grid.yaml", "--plugins", "my parts/my_parts.py", "--data.cache_dir", "cache"]
    cli.main(args)
    assert "nearest_l1" in capsys.readouterr().out
    cli.main([*args, "--plan", "--out", "planned", "--trainer.devices", "1"])
    with as_in_a_new_process():
        cli.main(["grid", str(next(Path("planned/plans").iterdir())), "--task", "0"])
    assert metrics("planned/cdkt_cub/seed0")["accuracy"] > 0.5

    command = [sys.executable, "-X", "importtime", "-m", "fewshot_gp", "predict", "runs/grid/cdkt_cub/seed0", "new"]
    done = subprocess.run(
        [*command, "--support", "own", *args[2:4], "--cache_dir", "cache"], capture_output=True, text=True
    )
    assert ("Labelled 8 images" in done.stderr, "pytorch_lightning" in done.stderr) == (True, False)
