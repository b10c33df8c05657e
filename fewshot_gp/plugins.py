"""Everything that a plugin needs: a function to register each kind of part, and the classes to build on.

Importing this module does not import Lightning.
"""

import importlib
from collections.abc import Callable, MutableMapping
from dataclasses import is_dataclass
from types import SimpleNamespace
from typing import Any, TypeVar

from torch import nn

from fewshot_gp._util.download import Source
from fewshot_gp.data.adaptation.sets import ADAPTATION_SETS, AdaptationSet
from fewshot_gp.data.episodic.layouts import Layout
from fewshot_gp.data.episodic.sets import EPISODIC_SETS, EpisodicSet
from fewshot_gp.data.image_set import ImageSet
from fewshot_gp.encoders.backbones import BACKBONES
from fewshot_gp.encoders.frozen import FrozenEncoder
from fewshot_gp.encoders.registry import LOADERS, RESERVED
from fewshot_gp.errors import FewShotError
from fewshot_gp.gp.deep_kernels import BASE_KERNELS, BaseKernel
from fewshot_gp.images.reading import ImageFormat, PackedImage
from fewshot_gp.models.baselines import BASELINES
from fewshot_gp.models.baselines.episodic.base import EpisodicBaseline, MinibatchBaseline
from fewshot_gp.models.baselines.episodic.deep_kernel import DeepKernelBaseline, KernelKeys
from fewshot_gp.models.baselines.episodic.inner_loop import Adapting, InnerKeys, support_loss
from fewshot_gp.models.baselines.frozen.base import FrozenBaseline, Problem, Text, zero_shot_logits
from fewshot_gp.models.baselines.frozen.scores import ScorePredictor
from fewshot_gp.models.baselines.keys import Keys
from fewshot_gp.models.predictor import Tuner
from fewshot_gp.records import Examples, Features, Prediction, Tasks

__all__ = [
    "AdaptationSet",
    "Adapting",
    "BaseKernel",
    "DeepKernelBaseline",
    "EpisodicBaseline",
    "EpisodicSet",
    "Examples",
    "Features",
    "FewShotError",
    "FrozenBaseline",
    "FrozenEncoder",
    "ImageFormat",
    "ImageSet",
    "InnerKeys",
    "KernelKeys",
    "Keys",
    "Layout",
    "MinibatchBaseline",
    "PackedImage",
    "Prediction",
    "Problem",
    "ScorePredictor",
    "Source",
    "Tasks",
    "Text",
    "Tuner",
    "register_backbone",
    "register_dataset",
    "register_encoder",
    "register_kernel",
    "register_method",
    "support_loss",
    "zero_shot_logits",
]

M = TypeVar("M", bound=type)

_OWNERS: dict[tuple[str, str], str] = {}
"""For each kind of part and registered name, the name of the class or function that was registered under it."""

# The names of the methods that are not such baselines. Their classes would import Lightning.
_OTHER_METHODS = (
    "gp_ensemble",
    "gp_ensemble_transductive",
    "gp_multi_label",
    "gp_anomaly",
    "cdkt",
    "clip_lora",
    "patchcore",
    "anomaly_dino",
)


def register_method(method: M) -> M:
    """Register a method, so that `--method` can choose it by its `name`.

    Args:
        method: A subclass of `EpisodicBaseline`, of `FrozenBaseline`, or of one of this package's LightningModules. It
            must set `name` itself, and not inherit it.

    Returns:
        The same class, so that this function can be used as a decorator.

    Raises:
        FewShotError: If it is no such class, or if its name is invalid or taken.
    """
    name = vars(method).get("name") if isinstance(method, type) else None
    if not isinstance(name, str):
        raise FewShotError(f"register_method takes a class that sets its own `name`, but it was given {method!r}.")
    if issubclass(method, FrozenBaseline) and method.keys_class is not Keys and is_dataclass(method):
        raise FewShotError(
            f"{method.__name__} has a keys_class, so it cannot also be a dataclass or inherit from one. "
            "Put @dataclass on the keys class alone."
        )
    if issubclass(method, EpisodicBaseline | FrozenBaseline):
        table = dict.fromkeys(_OTHER_METHODS) | {baseline.name: baseline for baseline in BASELINES}
        _add("method", name, method, table)
        BASELINES[:] = [baseline for baseline in table.values() if baseline is not None]
        return method
    methods = importlib.import_module("fewshot_gp.methods")  # Imported late, because it imports Lightning.
    if not issubclass(method, methods.Method):
        raise FewShotError(
            f"{method.__name__} must subclass EpisodicBaseline, FrozenBaseline or one of fewshot_gp's LightningModules."
        )
    _add("method", name, method, methods.METHODS)
    return method


def register_kernel(name: str, kernel: Callable[[], BaseKernel]) -> None:
    """Register a kernel for the GP ensemble, for CDKT and for the baselines with a deep kernel.

    Args:
        name: The value of `model.kernel` that chooses it.
        kernel: A subclass of `BaseKernel`, or a function that returns a new kernel. It is called without arguments.

    Raises:
        FewShotError: If `kernel` does not create a `BaseKernel`, or if the name is invalid or taken.
    """
    if not callable(kernel) or isinstance(kernel, BaseKernel) or not isinstance(kernel(), BaseKernel):
        raise FewShotError(f"The kernel {name} must be a subclass of BaseKernel, or a function that returns one.")
    _add("kernel", name, kernel, BASE_KERNELS)


def register_encoder(name: str, load: Callable[[str], FrozenEncoder]) -> None:
    """Register a frozen encoder, so that `data.encoders` and `--backbone` accept `name` and `name:ANYTHING`.

    Args:
        name: The part of the encoder's name before the colon.
        load: A function that takes the text after the colon, and returns the encoder.

    Raises:
        FewShotError: If `load` is not a function, or if the name is invalid or taken.
    """
    if name in RESERVED or not callable(load):
        raise FewShotError(f"The encoder {name} needs a name that no shipped one has, and a function that loads it.")
    loader = SimpleNamespace(load=load, title=getattr(load, "__qualname__", name))
    _add("encoder", name, loader, LOADERS)


def register_backbone(name: str, build: Callable[[int], nn.Module]) -> None:
    """Register a network for the episodic methods to train.

    Args:
        name: The value of `--backbone` that chooses it.
        build: A function from the number of colour channels to a new network. The network takes N square images,
            [N, channels, side, side], and returns D features for each, [N, D].

    Raises:
        FewShotError: If the name is invalid or taken.
    """
    _add("backbone", name, build, BACKBONES)


def register_dataset(name: str, dataset: EpisodicSet | AdaptationSet) -> None:
    """Register a data set.

    Args:
        name: The value of `data.dataset` that chooses it.
        dataset: An `EpisodicSet` for the episodic methods, or an `AdaptationSet` for the methods on frozen encoders.

    Raises:
        FewShotError: If `dataset` is neither, or if the name is invalid or taken.
    """
    if not isinstance(dataset, EpisodicSet | AdaptationSet) or name in ("folder", "features"):
        raise FewShotError(f"The data set {name} must be an EpisodicSet or an AdaptationSet, under a name of its own.")
    if isinstance(dataset, EpisodicSet):
        _add("episodic data set", name, dataset, EPISODIC_SETS)
    else:
        _add("data set", name, dataset, ADAPTATION_SETS)


def _add(kind: str, name: str, part: Any, table: MutableMapping[str, Any]) -> None:
    """Put `part` in `table` under `name`, unless the name is invalid or belongs to another part.

    Saved models refer to parts by name, so a name must keep its meaning. The same class or function may be registered
    again, as happens when a notebook's cell is run twice.
    """
    if not isinstance(name, str) or not name.replace("-", "_").isidentifier():
        raise FewShotError(f"A {kind}'s name is made of letters, digits, _ and -, and {name!r} is not.")
    owner = getattr(part, "__qualname__", None) or getattr(part, "title", type(part).__name__)
    taken = name in table
    if (kind, name) in _OWNERS:
        taken = _OWNERS[kind, name] != owner
    if taken:
        raise FewShotError(f"There is a {kind} called {name} already. Choose another name.")
    table[name] = part
    _OWNERS[kind, name] = owner
