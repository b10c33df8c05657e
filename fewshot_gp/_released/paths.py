"""The import paths that have moved. Each gives a module with the names of those that took its place."""

import importlib
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType


def _each(old: str, new: str, names: str) -> dict[str, str]:
    return {old + name: new + name for name in names.split()}


# fmt: off
MOVED = {
    **dict.fromkeys(("comparison", "gp.ensemble", "grids", "inference", "predictors"), ""),
    **_each("", "_util.", "download files progress ranks seeding startup text version"),
    **_each("comparison.", "experiments.", "published report tables"),
    **_each("grids.", "experiments.", "stages tasks"),
    **_each("data.", "methods.", "episodic_data feature_data"),
    **_each("data.", "data.own.", "label_table screening"), **_each("data.own_", "data.own.", "images layouts"),
    **_each("data.", "data.features.", "encoding prompts"),
    **_each("data.adaptation_", "data.features.", "layouts sets"),
    **_each("data.feature_", "data.features.", "cache file sources"),
    **_each("data.episodic_", "data.episodic.", "layouts sets"),
    **_each("inference.", "api.", "answers classifier command heads writing"),
    **_each("gp.ensemble.", "models.ensemble.", "model objective paper"),
    **_each("predictors.", "models.ensemble.", "paper_tuner recipes"),
    **_each("rivals.", "models.baselines.frozen.", "clip_adapter coop ens_cafo ens_lp ens_lp_zero_shot gda "
            "linear_probe search tip_adapter tip_adapter_f zero_shot"),
    **_each("rivals.", "models.baselines.episodic.", "abml baseline_pp bayesian_maml bayesian_maml_chaser deep_kernel "
            "dkt feature_transfer gibbs inner_loop ls_gibbs maml matchingnet ove_pg protonet relationnet"),
    "calibration.fitting": "calibration.links", "comparison.experiments": "experiments.grouping",
    "data.augmentation": "data.episodic.augmentation", "data.base": "methods.data",
    "data.digits": "data.features.layouts", "data.synthetic": "data.features.layouts",
    "data.episode_stores": "data.episodic.stores", "data.episodes": "data.episodic.samplers",
    "data.image_store": "data.episodic.cache", "estimator": "api.estimator", "images": "encoders.images",
    "encoders.soft_prompts": "models.baselines.frozen.soft_prompts",
    "encoders.support_norm": "models.baselines.episodic.maml",
    "gp.ensemble.one_shot": "_released.one_shot models.ensemble.paper_tuner",
    "gp.ensemble.folds": "calibration.folds _released.one_shot", "gp.evidence": "models.ensemble.evidence",
    "gp.examples": "records", "gp.logistic_softmax": "models.cdkt.likelihood",
    "gp.mean_field": "models.cdkt.mean_field",
    "gp.polya_gamma": "models.baselines.episodic.polya_gamma", "gp.whitening": "models.ensemble.whitening",
    "inference.embedding": "_released.inference data.folders", "inference.ensemble_fit": "_released.inference",
    "inference.labelled": "data.own.given",
    "methods.cdkt_recipes": "models.cdkt.recipes", "methods.rivals": "methods.baselines",
    "predictors.base": "models.predictor", "predictors.tuner": "models.predictor",
    "predictors.cdkt": "models.cdkt.predictor", "predictors.ensemble_tuner": "models.ensemble.tuner",
    "predictors.episodic": "models.episodic", "predictors.inputs": "models.inputs",
    "predictors.exact_gp": "models.ensemble.predictor", "predictors.gp_ensemble": "models.ensemble.predictor",
    "predictors.linear": "models.baselines.frozen.scores", "predictors.scores": "models.baselines.frozen.scores",
    "predictors.memory": "models.memory models.ensemble.recipes", "predictors.paper_gp": "models.ensemble.paper",
    "rivals": "models.baselines", "rivals.episodic": "models.baselines.episodic.base",
    "rivals.frozen": "models.baselines.frozen.base",
}
# fmt: on
_FORMER_WORDS = {"Baseline": "Rival", "BASELINE": "RIVAL", "ImageHash": "Look"}


class _Moved(ModuleType):
    def __setattr__(self, name: str, value: object) -> None:
        """A program that replaces a function or a constant here means the one that is used."""
        super().__setattr__(name, value)
        for module in _successors(self) if not name.startswith("__") else ():
            if name in vars(module):
                setattr(module, name, value)


def _successors(module: ModuleType) -> list[ModuleType]:
    paths = MOVED[module.__name__.removeprefix("fewshot_gp.")].split()
    return [importlib.import_module(f"fewshot_gp.{path}") for path in paths]


class MovedModules(MetaPathFinder, Loader):
    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        package, _dot, path = name.partition(".")
        if package != "fewshot_gp" or path not in MOVED:
            return None
        return ModuleSpec(name, self, is_package=any(other.startswith(f"{path}.") for other in MOVED))

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _Moved(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        for successor in _successors(module):
            for name, value in vars(successor).items():
                if not isinstance(value, ModuleType) and (name == "__version__" or not name.startswith("__")):
                    names = {name, *(name.replace(new, old) for new, old in _FORMER_WORDS.items())}
                    vars(module).update(dict.fromkeys(names, value))
