"""The command line: LightningCLI with flat `model.*` and `data.*` keys for the method that the configs name."""

import functools
import inspect
import json
import logging
import operator
import re
from pathlib import Path
from typing import Any, NoReturn, get_args

import torch
import yaml
from pytorch_lightning import Callback, Trainer, seed_everything
from pytorch_lightning.cli import LightningArgumentParser, LightningCLI
from pytorch_lightning.utilities.exceptions import MisconfigurationException
from typing_extensions import override

from fewshot_gp._util.discovery import HELP
from fewshot_gp._util.private_apis import WithoutSeeding, leave_signals_alone
from fewshot_gp._util.version import __version__
from fewshot_gp.calibration.decisions import Policy
from fewshot_gp.encoders.settings import usual_precision
from fewshot_gp.errors import FewShotError, brief, listing
from fewshot_gp.methods import METHODS, FrozenFeatureMethod, method_class
from fewshot_gp.methods.base import Method
from fewshot_gp.methods.data import FewShotDataModule
from fewshot_gp.methods.episodic import EpisodicMethod
from fewshot_gp.methods.image_files import ImageFileMethod
from fewshot_gp.runs.checkpoints import WholeCheckpoints
from fewshot_gp.runs.config_files import (
    ConfigFile,
    Flag,
    flatten,
    join_repeats,
    load_plugins,
    read_arguments,
    settle_method,
    shipped_names,
)
from fewshot_gp.runs.console import COMMANDS
from fewshot_gp.runs.contents import MODEL, NEXT
from fewshot_gp.runs.csv_log import CSVLog
from fewshot_gp.runs.folder import RunFolder, experiment_name
from fewshot_gp.runs.from_model import GivenModel
from fewshot_gp.runs.keys import SUPPLIED, check_keys, plain_type_error, sections_of
from fewshot_gp.runs.tracking import name_wandb_runs

log = logging.getLogger(__name__)

_TRAINER_DEFAULTS = {"devices": 1, "num_sanity_val_steps": 0, "enable_model_summary": False}
_SEEDS = 2**32


class _Parser(LightningArgumentParser):
    @override
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        """Raise the `message` without the usage text, which lists some seventy keys."""
        raise FewShotError(plain_type_error(message)) from ex


class RunConfig(WithoutSeeding, LightningCLI):
    """A run's resolved settings, with the module, DataModule and folder that they describe. It writes nothing.

    Args:
        args: The command line, without the command.
        command: The command's name.
        arguments: The configs and keys to resolve, for a command that takes other arguments than `train` does. By
            default they are read from `args`.

    Attributes:
        config: All keys, by section.
        model: The LightningModule.
        datamodule: The DataModule.
        folder: The run's folder.
        settings: The keys that decide the run's results, under flat names such as `data.shots`.
        policy: The settings for when the saved model abstains, and for the coverage of its prediction sets.
        given: The saved model to test, if `from_model` names one.
    """

    model: Method
    datamodule: FewShotDataModule

    def __init__(
        self, args: list[str], command: str = "train", arguments: list[ConfigFile | Flag] | None = None
    ) -> None:
        self.args = list(args)
        self.command = command
        arguments = load_plugins(join_repeats(read_arguments(args) if arguments is None else arguments))
        self.files = [argument.path for argument in arguments if isinstance(argument, ConfigFile)]
        self.given = GivenModel.named_in(arguments)
        if self.given is not None:
            arguments.append(Flag("method", self.given.method))
        name = settle_method(arguments)
        asks_only = any(isinstance(a, Flag) and a.key in ("help", "print_config") for a in arguments)
        if name is None and not asks_only:
            raise FewShotError("No method is chosen. Start with a config, such as --config demo.yaml, or see --help.")
        self.method = method_class(name or "cdkt")
        check_keys(arguments, self.method)
        self.words = [_word(argument) for argument in arguments]
        shipped = shipped_names()
        super().__init__(
            self.method,
            self.method.data_class,
            save_config_callback=None,
            parser_class=_Parser,
            parser_kwargs={
                "prog": f"fewshot-gp {command}",
                "usage": "%(prog)s --config NAME_OR_PATH [--config MORE] [--key value ...]",
                "description": (
                    f"{COMMANDS[command]} The model and data keys below are those of "
                    f"{self.method.name}; add a --config to see its method's. Shipped configs: {', '.join(shipped)}."
                ),
                "dump_header": [f"fewshot_gp {__version__}"],
            },
            run=False,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )

    @override
    def add_default_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        add = parser.add_argument
        add("--method", type=str, default=self.method.name, help=f"One of {', '.join(METHODS)}.")
        add("--seed", type=int, default=0, help="Decides splits, episodes and initial weights.")
        add("--output_dir", type=str | None, help="The run's folder. By default, one under runs/ named for the config.")
        add("--overwrite", type=bool, default=False, help="Replace the run in that folder. Edited files are kept.")
        add("--checkpoint_steps", type=int, default=100, help="The most steps between two checkpoints.")
        add("--from_model", type=str | None, help="A saved model/ folder to test on this run's data, without training.")
        add("--coverage", type=float, default=Policy.coverage, help="The share of sets that should hold the class.")
        add(
            "--abstain_rate",
            type=float,
            default=Policy.abstain_rate,
            help="The share of familiar images to abstain on.",
        )
        add("--max_error", type=float | None, help="Instead, abstain until at most this share of the answers is wrong.")
        add("--report", type=bool, default=True, help="Whether to draw the figures, and write report.html.")
        add("--download_only", type=bool, default=False, help="Fetch the data and weights, and stop.")
        add("--plugins", type=list[str] | None, metavar="FILE_OR_MODULE", help=HELP)
        if issubclass(self.method, EpisodicMethod):
            networks = "conv4, conv6, resnet10, timm:NAME, or a frozen encoder such as hf:facebook/dinov2-small."
            add("--backbone", type=str, default="conv4", help=networks)

    @override
    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        # For keys such as limit_test_batches, 1 means one batch and 1.0 means all. Python's cache of union types may
        # put float before int, and 1 would then be parsed as 1.0. Such keys are added again with int first.
        keys = {key: get_args(x.annotation) for key, x in inspect.signature(Trainer).parameters.items()}
        turned = {key: x for key, x in keys.items() if int in x and float in x[: x.index(int)]}
        for section, owner in sections_of(self.method).items():
            skip = {*SUPPLIED[section], *(turned if section == "trainer" else ())}
            parser.add_class_arguments(owner, section, skip=skip, instantiate=False, fail_untyped=False)
        for key, types in turned.items():
            default = inspect.signature(Trainer).parameters[key].default
            parser.add_argument(f"--trainer.{key}", type=functools.reduce(operator.or_, types, int), default=default)
        defaults = _TRAINER_DEFAULTS | self.method.trainer_defaults
        parser.set_defaults({f"trainer.{key}": value for key, value in defaults.items()})

    @override
    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        self.config = parser.parse_args(self.words)
        if self.given is not None:
            self.given.settle(self.config, parser.get_defaults())
        if not 0 <= self.config.seed < _SEEDS:
            raise FewShotError(f"seed must be from 0 to {_SEEDS - 1}, but it is {self.config.seed}.")
        seed_everything(self.config.seed, verbose=False)

    @override
    def instantiate_classes(self) -> None:
        resolved = yaml.safe_load(self.parser.dump(self.config, skip_unset=False))
        defaults = flatten(
            yaml.safe_load(self.parser.dump(self.parser.get_defaults(), skip_validation=True, skip_unset=False))
        )
        # Trainer keys at their defaults are left out, so that a new Lightning option does not change the settings by
        # which an existing run is recognised.
        settings = {k: v for k, v in flatten(resolved).items() if not k.startswith("trainer.") or v != defaults[k]}
        if self.given is not None:
            settings["from_model"] = self.given.digest
        initial_folder = settings.get("model.initial_model")
        initial = None if initial_folder is None else GivenModel(initial_folder, "its initial model")
        if initial is not None:
            settings["model.initial_model"] = initial.digest
        self.datamodule = self.method.data_class(**dict(self.config.data.items()), seed=self.config.seed)
        content = self.datamodule.content()
        if content:
            settings["data.content"] = content[:16]
        label = "+".join(path.stem for path in self.files if path.stem != "wandb") or self.method.name
        experiment = experiment_name(label, settings)
        path = self.config.output_dir or Path("runs", f"{experiment}-seed{self.config.seed}")
        self.folder = RunFolder(path, resolved, settings)
        self.settings = settings
        former = self.folder.former_defaults(defaults)
        if former:
            log.info(f"The run in {path} began with other defaults for {listing(list(former))}, and keeps them.")
            for key, value in former.items():
                self.config[key] = tuple(value) if isinstance(value, list) and key.startswith("model.") else value
            self.instantiate_classes()
            return
        for given in filter(None, (self.given, initial)):
            given.require_outside(self.folder.path / MODEL)
            given.require_outside(self.folder.path / NEXT)

        name_wandb_runs(self.config.trainer.logger, experiment, self.config.seed, self.folder)
        if self.config.checkpoint_steps < 1:
            raise FewShotError(f"checkpoint_steps must be at least 1, but it is {self.config.checkpoint_steps}.")
        if issubclass(self.method, FrozenFeatureMethod) and self.given is None and self.config.trainer.max_epochs != 1:
            raise FewShotError(f"{self.method.name} tunes in one epoch, so trainer.max_epochs must be 1.")
        self.config_init = self.parser.instantiate(self.config)
        self.policy = Policy(self.config.coverage, self.config.abstain_rate, self.config.max_error)
        if issubclass(self.method, ImageFileMethod) and self.policy != Policy():
            raise FewShotError(f"coverage, abstain_rate and max_error do not apply to {self.method.name}. Remove them.")
        supplied = {"backbone": self.config.backbone} if issubclass(self.method, EpisodicMethod) else {}
        self.model = self.method(**supplied, **self.config_init.get("model", {}))
        if isinstance(self.model, EpisodicMethod) and self.config.trainer.precision is None:
            self.model.bfloat16_on_cpu = usual_precision(torch.device("cpu")) == "bfloat16"

    def build_trainer(self, callbacks: list[Callback], part_of: Trainer | None = None) -> Trainer:
        """Return the configured `Trainer`.

        Args:
            callbacks: The callbacks to put before those in the config.
            part_of: A trainer of several processes, if the new one is to be for this process alone.
        """
        options = dict(self.config_init.trainer.items(branches=True, nested=False))
        own = options["callbacks"] or []
        options["callbacks"] = callbacks + (own if isinstance(own, list) else [own])
        options["enable_autolog_hparams"] = False  # The loggers get the whole config, under its own keys.
        options["default_root_dir"] = options["default_root_dir"] or self.folder.path
        if options["accelerator"] == "auto" and not torch.cuda.is_available():
            options["accelerator"] = "cpu"  # Not Apple's MPS, which has no float64.
        given = options["logger"]
        if given is not False:  # The report draws its curves from the CSV files.
            loggers = [] if given in (None, True) else given if isinstance(given, list) else [given]
            options["logger"] = [CSVLog(self.folder.logs), *loggers]
        if isinstance(options["strategy"], str):  # These differ only in how processes start, which `processes` does.
            options["strategy"] = re.sub("^ddp_(spawn|fork|notebook)", "ddp", options["strategy"])
        if part_of is not None:
            device = part_of.strategy.root_device
            devices = 1 if device.type == "cpu" else [device.index]
            options |= {"strategy": "auto", "num_nodes": 1, "devices": devices, "logger": part_of.loggers or False}
        try:
            trainer = Trainer(**options)
        except (MisconfigurationException, ValueError, RuntimeError) as error:
            raise refused_by_lightning(error) from error
        trainer.strategy.checkpoint_io = WholeCheckpoints()
        leave_signals_alone(trainer)  # See `stopping`.
        return trainer


def refused_by_lightning(error: Exception) -> FewShotError:
    """Return Lightning's `error` about the trainer's settings as one that the command prints."""
    return FewShotError(f"Lightning refuses the trainer.* settings: {brief(error, 400)}")


def _word(argument: ConfigFile | Flag) -> str:
    """Return a config file or a flag as a single `--key=value` argument for the parser."""
    if isinstance(argument, ConfigFile):
        return f"--config={json.dumps(flatten(argument.content), default=str, ensure_ascii=False)}"
    return f"--{argument.key}" if argument.value is None else f"--{argument.key}={argument.value}"
