"""Configuring a run that tests a saved model, given by `--from_model`, instead of training one."""

import logging
from pathlib import Path
from typing import Any

from fewshot_gp._util.files import value_digest
from fewshot_gp.encoders.backbones import frozen_encoder
from fewshot_gp.encoders.bundle import bundled_names
from fewshot_gp.encoders.registry import with_taps
from fewshot_gp.errors import FewShotError, listing
from fewshot_gp.runs.config_files import ConfigFile, Flag, find_config, flatten, read_config
from fewshot_gp.saved import finds_defects, model_folder, read_description

log = logging.getLogger(__name__)


def config_for_evaluating(
    model: Path, labelled: str, out: str, encoders: list[str] | None, plugins: list[str]
) -> ConfigFile:
    """Return the config of a run that tests a saved model on a user's labelled images.

    Args:
        model: The model's folder, or that of its run.
        labelled: Class folders, a label file or a feature file.
        out: The folder for the results.
        encoders: Where the model's frozen encoders now lie, if they have moved.
        plugins: The files or modules that the model needs.
    """
    model = model_folder(model)
    description = read_description(model)
    try:
        own_names = [encoder["name"] for encoder in description["encoders"]]
        is_episodic = "backbone" in description["settings"]
        policy = dict(description.get("policy", {}))
    except (KeyError, TypeError) as error:
        raise FewShotError(f"The model in {model} is damaged or incomplete: {error}") from error
    names = with_taps(encoders, own_names) if encoders else own_names
    copies = bundled_names(model, names)
    names = [copies.get(name, name) for name in names]

    if finds_defects(description):
        file = find_config("gp_anomaly.yaml")
    elif is_episodic:
        file = find_config("cdkt_folder.yaml")
    else:
        file = find_config("gp_features.yaml" if labelled.endswith(".npz") else "gp_folder.yaml")
    keys = flatten(read_config(file)) | {key: value for key, value in policy.items() if value is not None}
    keys |= {"from_model": str(model), "data.path": labelled, "output_dir": out, "plugins": plugins}
    if names and not is_episodic:
        keys["data.encoders"] = names
    elif encoders or copies:
        keys["backbone"] = f"frozen:{names[0]}"
    return ConfigFile(file, keys)


class GivenModel:
    """A saved model that a run reads, as `--from_model` or `--model.initial_model` names it.

    Args:
        folder: The model's folder, or that of its run.
        role: What messages call it.

    Attributes:
        folder: Where it lies.
        method: The name of its method.
        digest: A digest of the model's description. It replaces the path in the run's settings, so that moving the
            model gives the same run, and changing its weights gives a different one.
    """

    def __init__(self, folder: str, role: str = "the model to test") -> None:
        self._role = role
        self.folder = model_folder(folder)
        description = read_description(self.folder)
        try:
            self.method = description["method"]
            self._backbone = description["settings"].get("backbone")
        except KeyError as error:
            raise FewShotError(f"The model in {self.folder} is damaged or incomplete: {error}") from error
        self.digest = value_digest(description)

    @classmethod
    def named_in(cls, arguments: list[ConfigFile | Flag]) -> "GivenModel | None":
        """Return the model named by the last `from_model` setting in `arguments`, or None if there is none."""
        folder = None
        for argument in arguments:
            if isinstance(argument, ConfigFile):
                folder = argument.content.get("from_model", folder)
            elif argument.key == "from_model":
                folder = None if argument.value == "null" else argument.value
        return None if folder is None else cls(str(folder))

    def settle(self, config: Any, defaults: Any) -> None:
        """Put the saved model's backbone into `config`, and reset the `model.*` keys, warning if any were set."""
        idle = [f"model.{key}" for key, value in config.get("model", {}).items() if value != defaults.model[key]]
        for key in idle:
            config[key] = defaults[key]
        # A frozen encoder may have moved. Its weights are checked once it has loaded.
        if self._backbone is not None and not (frozen_encoder(self._backbone) and frozen_encoder(config.backbone)):
            if config.backbone not in (self._backbone, defaults.backbone):
                idle.append("backbone")
            config.backbone = self._backbone
        if idle:
            log.warning(f"A saved model keeps its own settings, so these have no effect: {listing(idle, 10)}.")

    def require_outside(self, run_model: Path) -> None:
        """Refuse a run that would write `run_model` over this model."""
        if self.folder.resolve().is_relative_to(run_model.resolve()):
            raise FewShotError(
                f"This run would replace {self.folder}, {self._role}. Choose another --output_dir or --out."
            )
