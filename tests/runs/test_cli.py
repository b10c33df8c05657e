import inspect
import sys
from pathlib import Path
from typing import get_args

import pytest
import yaml
from pytorch_lightning import Trainer

from fewshot_gp.runs.config import RunConfig
from tests.commands import CDKT


def parse(*args):
    return RunConfig([str(arg) for arg in args])


@pytest.mark.parametrize("name", ["007", "2024", "1.5"])
def test_a_name_that_yaml_takes_for_a_number_is_not_misread(name):
    assert parse("-c", "gp_folder.yaml", "--data.path", name).datamodule.own.paths == [Path(name)]
    Path("own.yaml").write_text(f"data: {{path: {name}}}")
    with pytest.raises(ValueError, match=r"^data\.path must be text.* in quotes"):
        parse("-c", "gp_folder.yaml", "-c", "own.yaml")


def test_help_lists_the_keys_of_the_chosen_method(capsys):
    for args, present, absent in [
        ([], "--model.temperature", "--data.encoders"),
        (["-c", "demo.yaml"], "--data.encoders", "--backbone"),
    ]:
        with pytest.raises(SystemExit) as exit_info:
            parse(*args, "--help")
        text = capsys.readouterr().out
        assert (exit_info.value.code, present in text, absent in text) == (0, True, False)


@pytest.mark.parametrize("config", ["cdkt_cub.yaml", "gp_eurosat.yaml"])
def test_a_printed_config_describes_the_same_run(config, capsys):
    with pytest.raises(SystemExit):
        parse("--config", config, "--print_config", "--data.shots", 5)
    Path("printed.yaml").write_text(capsys.readouterr().out)
    assert yaml.safe_load(Path("printed.yaml").read_text())["data"]["shots"] == 5
    assert parse("-c", "printed.yaml").folder.identity == parse("-c", config, "--data.shots=5").folder.identity


def test_a_config_in_the_current_folder_wins():
    Path("cdkt_cub.yaml").write_text("method: protonet\ndata: {dataset: omniglot}")
    assert parse("--config", "cdkt_cub.yaml").model.name == "protonet"


@pytest.mark.parametrize("switch", [["--config", "methods/protonet.yaml"], ["--method", "protonet"]])
def test_another_method_drops_the_model_keys_and_keeps_the_rest(switch):
    Path("mine.yaml").write_text("model: {lr: 0.5, temperature: 0.3}\ndata: {shots: 5}\ntrainer: {max_steps: 7}")
    cli = parse("--config", "cdkt_cub.yaml", "--config", "mine.yaml", *switch)
    assert (cli.model.name, cli.model.lr) == ("protonet", 1e-3)
    assert (cli.config.data.dataset, cli.config.data.shots, cli.config.trainer.max_steps) == ("cub", 5, 7)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_yaml_as_people_save_it(encoding):
    Path("mine.yaml").write_bytes("model:\r\n  lr: 1e-2\r\ntrainer:\r\ndata:\r\n  root: données\r\n".encode(encoding))
    cli = parse("--config", "cdkt_cub.yaml", "--config", "mine.yaml")
    assert (cli.model.lr, cli.datamodule.options.root) == (0.01, Path("données"))


@pytest.mark.parametrize("name", ["007", "2024-01-01", "1e3", "yes", "a: b", "my run #1"])
def test_folder_names_stay_as_typed(name):
    cli = parse("-c", "cdkt_cub.yaml", "--output_dir", name, "--data.root", name, "--data.cache_dir", name)
    assert cli.folder.path == cli.datamodule.options.root == cli.datamodule.options.cache_dir == Path(name)


def test_a_list_can_be_extended():
    cli = parse("--config", "demo.yaml", "--data.encoders+", "hf:facebook/dinov2-small")
    assert cli.datamodule.source.encoders == ["timm:resnet18.a1_in1k", "hf:facebook/dinov2-small"]


def test_the_default_folder_follows_what_is_computed_and_nothing_else():
    def folder(*args):
        return parse("--config", "cdkt_cub.yaml", *args).folder.path

    assert folder() == folder(
        "--data.root", "x", "--data.num_workers", 3, "--trainer.logger", "false", "--trainer.devices", "auto"
    )
    changes = [
        [],
        ["--seed", 1],
        ["--data.shots", 5],
        ["--model.lr", 0.1],
        ["--trainer.max_steps", 5],
        ["--method", "protonet"],
    ]
    assert len({folder(*change) for change in changes}) == len(changes)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ([], "No method is chosen"),
        (["--config"], "needs a file name"),
        (["--config", "cdkt_cubb.yaml"], "Did you mean cdkt_cub.yaml?"),
        (["--method", "cdtk"], "The choices are"),
        (["--method", "cdkt"], "data.dataset"),
        ([*CDKT, "--data.shot", 1], "Did you mean data.shots?"),
        ([*CDKT, "--shots", 1], "Did you mean data.shots?"),
        ([*CDKT, "--data.seed", 1], "Did you mean seed?"),
        ([*CDKT, "--data.shots", "many"], "data.shots"),
        ([*CDKT, "--data.shots", 0], "data.shots must be at least 1"),
        ([*CDKT, "--data.shots", 1, 2], "Unexpected argument '2'"),
        ([*CDKT, "--data.shots", 16], "001.Bird_0 has 18"),
        ([*CDKT, "--data.ways", 6], "the val split has 5"),
        ([*CDKT, "--data.episodes_per_step", 3], "multiple of"),
        ([*CDKT, "--data.encoders", "[timm:x]"], "does not apply to the method cdkt"),
        ([*CDKT, "--data.root", "nowhere"], "CUB-200-2011 is not in"),
        ([*CDKT, "--data.image_size", 8], "cannot take images of 8 px"),
        ([*CDKT, "--backbone", "conv5"], "Unknown backbone"),
        ([*CDKT, "--seed", -1], "seed must be"),
        ([*CDKT, "--model.temperature", 0], "model.temperature must be"),
        ([*CDKT, "--model.temperature", 1, "-c", "methods/protonet.yaml"], "does not apply to the method protonet"),
        ([*CDKT, "--trainer.accelerator", "abacus"], "abacus"),
        ([*CDKT, "--trainer.accelerator", "cpu", "--trainer.num_nodes", 2], "started by srun"),
        (
            [*CDKT, "--trainer.accelerator", "cpu", "--trainer.devices", 2, "--trainer.sync_batchnorm", "true"],
            "only ddp",
        ),
        ([*CDKT, "--checkpoint_steps", 0], "at least 1"),
        ([*CDKT, "--trainer.precision", "bf16-true"], "bf16-mixed"),
        (["-c", "demo.yaml", "--backbone", "conv4"], "does not apply to the method gp_ensemble"),
        (["-c", "demo.yaml", "--data.test_episodes", 5], "does not apply"),
        (["-c", "demo.yaml", "-c", "methods/protonet.yaml"], "does not apply to the method protonet"),
        (["-c", "demo.yaml", "--data.encoders", "[]"], "data.encoders is empty"),
        (["-c", "demo.yaml", "--data.templates", '["a {}"]'], "needs an open_clip encoder"),
        (["-c", "gp_eurosat.yaml", "--data.templates", "[a photo]"], "where the class name goes"),
        (["-c", "demo.yaml", "--model.lengths", "scalar"], "switch of the paper's recipe"),
        (["-c", "demo.yaml", "--trainer.max_epochs", 3], "tunes in one epoch"),
        (["-c", "demo.yaml", "--data.shots", "x"], "data.shots must be a whole number or null, but it is x."),
        (["-c", "demo.yaml", "--data.encoders", "clip_rn50"], 'written as "[first, second]"'),
        (["-c", "demo.yaml", "--recipe", "paper"], "Did you mean model.recipe?"),
        (["-c", "demo.yaml", "--data.path", "x.npz"], "gp_features.yaml"),
        (["-c", "demo.yaml", "--data.synthetic_shots", 2], "needs data.synthetic_path"),
        (["-c", "gp_features.yaml"], "--data.path FILE.npz"),
        (["-c", "gp_features.yaml", "--data.path", "x.npz"], "no feature file x.npz"),
        (["-c", "gp_features.yaml", "--data.path", "x.npz", "--data.train_crops", 2], "do not apply to a feature file"),
        (["-c", "gp_eurosat.yaml", "--data.encoders", "[dino_rn50]"], "--data.cache_dir"),
        (["-c", "gp_eurosat.yaml", "--data.sentences", "paper"], "gpt_file/eurosat_prompt.json"),
        (["-c", "gp_eurosat.yaml", "--data.sentences", "cupl"], "gpt3_prompts/CuPL_prompts_eurosat.json"),
        (["-c", "gp_pacs.yaml", "--data.sentences", "cupl"], "no published sentences for PACS"),
        (["-c", "gp_eurosat.yaml", "--data.shots", 19], "red has 18"),
        (["-c", "gp_eurosat.yaml", "--data.encoders", "[open_clip:local-dir:nowhere]"], "Cannot load the weights"),
    ],
)
def test_bad_input_gets_a_short_message_and_leaves_no_folder(args, message, refused):
    assert message in refused(*args)
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"data:\n  shotz: 1", "data.shotz in mine.yaml. Did you mean data.shots?"),
        (b"data: [", "not valid YAML"),
        (b"- a", "must hold keys"),
        (b"data: 3", "data"),
        ("data: {root: données}".encode("cp1252"), "encoding"),
    ],
)
def test_a_bad_config_file_is_explained(content, message, refused):
    Path("mine.yaml").write_bytes(content)
    assert message in refused(*CDKT, "--config", "mine.yaml")


def test_the_automatic_device_is_never_one_without_float64(monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr("pytorch_lightning.accelerators.MPSAccelerator.is_available", lambda: True)
    assert parse("-c", "demo.yaml").build_trainer([]).strategy.root_device.type == "cpu"


@pytest.mark.parametrize("number", [1, 1.0])
def test_a_count_of_batches_stays_a_count_whatever_was_imported_first(number, monkeypatch):
    """With scikit-learn imported before Lightning, its `Optional[Union[int, float]]` comes out with float first."""
    hints = inspect.unwrap(Trainer.__init__).__annotations__
    keys = [key for key, hint in hints.items() if {int, float} <= set(get_args(hint)) and key != "gradient_clip_val"]
    for key in keys:
        monkeypatch.setitem(hints, key, float | int | None)
    found = RunConfig(["-c", "cdkt_cub.yaml", *(f"--trainer.{key}={number}" for key in keys)]).config_init.trainer
    assert "limit_test_batches" in keys
    assert {type(found[key]) for key in keys} == {type(number)}


@pytest.mark.parametrize(
    "text",
    [
        "seed: 1\nseed: 2",
        "data:\n  ways: 2\ndata:\n  shots: 2",
        "data: {ways: 2, ways: 3}",
        "data.ways: 2\ndata: {ways: 3}",
    ],
)
def test_a_key_that_is_given_twice_is_refused(text, refused):
    Path("mine.yaml").write_text(text)
    assert "is given twice, on the lines" in refused(*CDKT, "--config", "mine.yaml")


def test_a_missing_extra_gives_its_command(refused, monkeypatch):
    monkeypatch.setitem(sys.modules, "polyagamma", None)
    assert "pip install polyagamma" in refused(*CDKT, "--config", "methods/ove_pg.yaml")
