"""Opening checkpoints of the formats 1 and 2, which held neither the module's arguments nor a calibrated model."""

import logging
from pathlib import Path
from typing import Any

import yaml
from torch import Tensor

log = logging.getLogger(__name__)

VERSION_KEY = "fewshot_gp_format_version"


def upgrade_checkpoint(checkpoint: dict[str, Any]) -> None:
    """Give `checkpoint` the entries of format 3. It is changed in place, since Lightning goes on reading from it."""
    if checkpoint[VERSION_KEY] >= 3 or "fitted" in checkpoint:
        return
    if "EpisodicData" in checkpoint:  # Lightning files a DataModule's state under the name of its class.
        checkpoint["EpisodicDataModule"] = checkpoint.pop("EpisodicData")
    checkpoint["fitted"] = None
    checkpoint["fitted_on"] = None
    checkpoint["test_sweeps"] = 30  # This was CDKT's default. Other methods do not read the entry.
    checkpoint["tuning_steps"] = checkpoint["global_step"]
    best = checkpoint.get("callbacks", {}).pop("Checkpoints", {}).get("best")
    checkpoint["best"] = {"score": best["score"], "step": best["step"]} if best else None
    if best:
        # The running average is what was validated, if there is one.
        checkpoint["best_weights"] = _under("average.", best["weights"]) or _under("predictor.", best["weights"])


def config_of_its_run(checkpoint_file: Path) -> dict[str, Any] | None:
    """Return the config of the run whose `checkpoints/` hold `checkpoint_file`, or None if it lies elsewhere."""
    config = checkpoint_file.absolute().parent.parent / "config.yaml"
    if checkpoint_file.absolute().parent.name != "checkpoints" or not config.is_file():
        return None
    content = yaml.safe_load(config.read_bytes())
    return content if isinstance(content, dict) and "method" in content else None


def arguments_from_config(config: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments that a run of this `config` gave its LightningModule."""
    backbone = {"backbone": config["backbone"]} if "backbone" in config else {}
    return backbone | (config.get("model") or {})


def arguments_from_weights(weights: dict[str, Tensor]) -> dict[str, Any]:
    """Return those arguments of an episodic method that the names of its `weights` give away."""
    arguments: dict[str, Any] = {}
    if not _under("predictor.", weights):
        return arguments
    if _under("predictor.backbone.1.5.", weights):
        arguments["backbone"] = "conv6"
    elif _under("predictor.backbone.1.layer4.", weights):
        arguments["backbone"] = "resnet10"
    if not _under("average.", weights):
        arguments["average_steps"] = 0
    return arguments


def _under(prefix: str, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    return {key.removeprefix(prefix): tensor for key, tensor in weights.items() if key.startswith(prefix)}
