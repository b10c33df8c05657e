"""`--from_model`: what a saved model decides about the run that tests it."""

import logging
from pathlib import Path
from typing import Any

from fewshot_gp._util.files import value_digest
from fewshot_gp.encoders.backbones import frozen_encoder
from fewshot_gp.errors import FewShotError, listing
from fewshot_gp.runs.config_files import ConfigFile, Flag
from fewshot_gp.saved import model_folder, read_description

log = logging.getLogger(__name__)


class GivenModel:
    """The folder that `--from_model` names.

    Attributes:
        digest: Stands for the model in a run's identity, so that a move is no change and new weights are one.
    """

    def __init__(self, folder: str) -> None:
        self.folder = model_folder(folder)
        description = read_description(self.folder)
        try:
            self.method, self._backbone = description["method"], description["settings"].get("backbone")
        except KeyError as error:
            raise FewShotError(f"The model in {self.folder} is damaged or incomplete: {error}") from error
        self.digest = value_digest(description)

    @classmethod
    def named_in(cls, arguments: list[ConfigFile | Flag]) -> "GivenModel | None":
        folder = None
        for argument in arguments:
            if isinstance(argument, ConfigFile):
                folder = argument.content.get("from_model", folder)
            elif argument.key == "from_model":
                folder = None if argument.value == "null" else argument.value
        return None if folder is None else cls(str(folder))

    def settle(self, config: Any, defaults: Any) -> None:
        """Put the model's own backbone into `config`, and take out the keys that only training reads."""
        idle = [f"model.{key}" for key, value in config.get("model", {}).items() if value != defaults.model[key]]
        for key in idle:
            config[key] = defaults[key]
        # A frozen encoder may have moved. Its weights are checked once it has loaded.
        if self._backbone is not None and not (frozen_encoder(self._backbone) and frozen_encoder(config.backbone)):
            idle += ["backbone"] * (config.backbone not in (self._backbone, defaults.backbone))
            config.backbone = self._backbone
        if idle:
            log.warning(f"A saved model keeps its own settings, so these have no effect: {listing(idle, 10)}.")

    def require_outside(self, run_model: Path) -> None:
        if self.folder.resolve().is_relative_to(run_model.resolve()):
            raise FewShotError(
                f"This run would replace {self.folder}, the model to test. Choose another --output_dir or --out."
            )
