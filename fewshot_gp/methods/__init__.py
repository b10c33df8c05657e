"""The LightningModules and DataModules."""

from fewshot_gp._util.discovery import find, load_installed
from fewshot_gp.methods.anomaly import AnomalyDINO, AnomalyMethod, GPAnomaly, PatchCore
from fewshot_gp.methods.anomaly_data import AnomalyDataModule
from fewshot_gp.methods.base import Method
from fewshot_gp.methods.baselines import method_of
from fewshot_gp.methods.cdkt import CDKT
from fewshot_gp.methods.clip_lora import CLIPLoRA
from fewshot_gp.methods.episodes import Episode
from fewshot_gp.methods.episodic import EpisodicMethod
from fewshot_gp.methods.episodic_data import EpisodicDataModule
from fewshot_gp.methods.feature_data import FeatureDataModule
from fewshot_gp.methods.frozen import FrozenFeatureMethod
from fewshot_gp.methods.gp_ensemble import GPEnsemble
from fewshot_gp.methods.multi_label import GPMultiLabel
from fewshot_gp.methods.multi_label_data import MultiLabelDataModule
from fewshot_gp.methods.transductive import TransductiveEnsemble
from fewshot_gp.models.baselines import BASELINES

__all__ = [
    "CDKT",
    "METHODS",
    "AnomalyDataModule",
    "AnomalyMethod",
    "Episode",
    "EpisodicDataModule",
    "EpisodicMethod",
    "FeatureDataModule",
    "FrozenFeatureMethod",
    "GPAnomaly",
    "GPEnsemble",
    "GPMultiLabel",
    "Method",
    "MultiLabelDataModule",
    "method_class",
]

METHODS: dict[str, type[Method]] = {
    method.name: method
    for method in (GPEnsemble, CDKT, TransductiveEnsemble, CLIPLoRA, GPMultiLabel, GPAnomaly, PatchCore, AnomalyDINO)
}
"""The LightningModules, by the name that a config's `method` key gives."""

_taken_in: set[type] = set()


def take_in_baselines() -> None:
    """Give `METHODS` a LightningModule for each baseline that has been registered since the last call."""
    METHODS.update({x.name: method_of(x) for x in BASELINES if x not in _taken_in or x.name not in METHODS})
    _taken_in.update(BASELINES)


def method_class(name: str) -> type[Method]:
    """Return the LightningModule of any method, a baseline or a plugin's included.

    Args:
        name: The name that a config's `method` key gives, such as `protonet`.

    Returns:
        The class. Its arguments are the method's `model.*` keys, and for an episodic method `backbone`.

    Examples:
        >>> model = method_class("protonet")(backbone="conv6")
        >>> model.hparams.backbone
        'conv6'
    """
    load_installed()
    take_in_baselines()
    return find("method", name, METHODS)


take_in_baselines()
