"""The `model.*` keys of a baseline: the settings that a user gives on the command line or in a config."""

import functools
import inspect
from dataclasses import dataclass, field, fields, make_dataclass
from typing import Any, ClassVar

from fewshot_gp.errors import require_positive_fields
from fewshot_gp.models.episodic import AVERAGE_STEPS

_SHIPPED_MODULES = f"{__package__}."


@dataclass
class Keys:
    """The settings of a baseline, which become its `model.*` keys.

    Subclass it as a dataclass, and name the subclass as the `keys_class` of an `EpisodicBaseline` or a
    `FrozenBaseline`. Each field that you add is a key that takes any value of its type, and its entry under `Args:` is
    its help. To refuse a value, override `__post_init__`, call the inherited one, and raise `FewShotError`.

    The four keys below control training on episodes. A `FrozenBaseline` does not have them unless it declares them.

    Args:
        lr: Adam's learning rate. By default 1e-3, or 1e-4 for pre-trained weights, or 1e-5 for a frozen encoder's head.
        weight_decay: AdamW's weight decay, which applies to matrices and convolution filters.
        average_steps: The most training steps that the tested weights are averaged over. 0 tests the last weights.
        muon_lr: If given, convolution filters are trained by Muon at this learning rate, such as 0.03, and not by Adam.

    Examples:
        >>> from dataclasses import dataclass
        >>> @dataclass
        ... class MarginKeys(Keys):
        ...     margin: float = 0.1
        >>> MarginKeys(margin=-1.0).margin
        -1.0
    """

    lr: float | None = None
    weight_decay: float = 0.0
    average_steps: int = AVERAGE_STEPS
    muon_lr: float | None = field(default=None, kw_only=True)

    _unchecked: ClassVar[tuple[str, ...]] = ("weight_decay", "average_steps")

    def __post_init__(self) -> None:
        check_shipped_keys(self, skip=self._unchecked)


def check_shipped_keys(keys: Any, skip: tuple[str, ...] = ()) -> None:
    """Check that the keys which this package's baselines declare hold positive numbers.

    Keys that a plugin adds are not checked, since only its author knows which values make sense.

    Args:
        keys: An instance of a dataclass, whose fields are `model.*` keys.
        skip: The names of further keys to leave unchecked.

    Raises:
        FewShotError: If a checked key holds a number that is not finite and above 0, or an empty list.
    """
    shipped_names: set[str] = set()
    for owner in type(keys).__mro__:
        if owner.__module__.startswith(_SHIPPED_MODULES):
            shipped_names.update(inspect.get_annotations(owner))
    plugin_names = [key.name for key in fields(keys) if key.name not in shipped_names]
    require_positive_fields(keys, but=[*skip, *plugin_names])


@functools.cache
def without_episodic_keys(keys_class: type) -> type:
    """Return a version of `keys_class` that does not take the keys for training on episodes.

    A baseline on frozen features would ignore the fields of `Keys`, such as `lr`, so it should not accept them.
    Any of them that a subclass of `Keys` declares again is its own key, and stays.

    Args:
        keys_class: A dataclass of `model.*` keys. It is returned as it is unless it subclasses `Keys`.
    """
    if not issubclass(keys_class, Keys):
        return keys_class
    # A dataclass shares the very `Field` objects that it inherits, so one that was declared again is another object.
    inherited = [key for key in fields(keys_class) if key in fields(Keys)]
    hidden = [(key.name, key.type, field(default=key.default, init=False, repr=False)) for key in inherited]
    namespace = {
        "__doc__": keys_class.__doc__,
        "__module__": keys_class.__module__,
        "_unchecked": tuple(key.name for key in fields(Keys)),
    }
    return make_dataclass(keys_class.__name__, hidden, bases=(keys_class,), namespace=namespace)
