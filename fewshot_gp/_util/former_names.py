"""The former names of attributes, methods and keyword arguments."""

import functools
from collections.abc import Callable
from operator import attrgetter
from typing import Any, TypeVar

T = TypeVar("T")

RENAMED = {
    "adopt": "use_model",
    "bytes_a_number": "itemsize",
    "looks": "hashes",
    "rival": "baseline",
    "rival_class": "baseline_class",
    "sharpness": "inverse_temperature",
}


def former_names(*names: str) -> Callable[[T], T]:
    """Let a function or a class go on taking these as keywords, and a class having them as members."""

    def decorate(owner: Any) -> Any:
        if not isinstance(owner, type):
            return _taking_former_keywords(owner)
        for method in vars(owner).keys() & {"__new__", "__init__", "_replace"}:
            setattr(owner, method, _taking_former_keywords(getattr(owner, method)))
        for old in names:
            setattr(owner, old, property(attrgetter(RENAMED[old]), lambda x, v, old=old: setattr(x, RENAMED[old], v)))  # type: ignore[misc]
        define_under_both_names(owner)
        return owner

    return decorate


def define_under_both_names(cls: type) -> None:
    """A subclass may override a member, or call its parent's, by either name."""
    for old, new in RENAMED.items():
        if callable(own := vars(cls).get(new, vars(cls).get(old))):
            setattr(cls, old, own)
            setattr(cls, new, own)


def _taking_former_keywords(function: Callable[..., T]) -> Callable[..., T]:
    @functools.wraps(function)
    def call(*args: Any, **keys: Any) -> T:
        return function(*args, **{RENAMED.get(key, key): value for key, value in keys.items()})

    return call
