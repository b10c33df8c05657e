"""Parts from outside the package, in every command."""

import json
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import yaml

from fewshot_gp import ImageClassifier, cli, plugins
from fewshot_gp.errors import FewShotError
from fewshot_gp.methods import CDKT as CDKTMethod
from fewshot_gp.methods import METHODS
from tests import fakes
from tests.commands import metrics, table
from tests.examples import as_in_a_new_process

MANUAL = (Path(__file__).parents[1] / "docs/extending.md").read_text()
PLUGIN = re.search(r"```python\n(.*?)```", MANUAL, re.DOTALL)[1]
QUICK = ["--data.dataset", "digit_classes", "--data.root", "data", "--data.ways", "3", "--data.queries", "3"]
QUICK += ["--data.val_episodes", "6", "--data.test_episodes", "6", "--trainer.max_steps", "2", "--report", "false"]
OWN_METHOD = ["--method", "nearest_l1", "--backbone", "pixels:4", *QUICK]
OWN_KERNEL = ["--config", "gp_folder.yaml", "--data.path", "own", "--data.encoders", "[pixels:2]"]
OWN_KERNEL += ["--model.kernel", "rational"]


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

    for _ in range(2):
        latest = plugins.register_method(define("mine"))
    assert [x for x in plugins.BASELINES if x.name == "mine"] == [latest]
    cosine = plugins.BASE_KERNELS["cosine"]
    for call in (
        *(lambda name=name: plugins.register_method(define(name)) for name in ("gda", "cdkt", "my method")),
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
    assert ImageClassifier.load("run")._model.predictor.temperature == 0.7

    places = plugins.Source("eurosat/2750"), plugins.Source("eurosat/split_zhou_EuroSAT.json")
    plugins.register_dataset("land", plugins.AdaptationSet("Land", *places, "{}", None, None))
    args = ["--method", "gp_ensemble", "--data.dataset", "land", "--data.encoders", f"[{clip_name}]"]
    assert "gp_ensemble on Land" in train(*args).out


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
