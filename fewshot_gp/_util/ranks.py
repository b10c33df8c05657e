"""Sharing work between the processes of one run. With one process, every function is the plain thing."""

import functools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from fewshot_gp.errors import FewShotError, explain

T = TypeVar("T")

# One process may download a data set, or fit, while the others wait. A dead one is noticed at once.
_PATIENCE = timedelta(days=7)


class SharedError(FewShotError):
    """One process's error, which all now raise."""


class _Failure(NamedTuple):
    message: str


def count() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if count() > 1 else 0


def is_first() -> bool:
    """Whether this is the process that writes files and prints."""
    return rank() == 0


@functools.lru_cache(1)
def _hosts(world: Any) -> Any:
    """The same processes, talking between hosts, so that a message never waits for a GPU."""
    return dist.new_group(backend="gloo", timeout=_PATIENCE)


def exchange(value: T) -> list[T]:
    """Every process's `value`, by rank. All must call it, unless they have failed inside `together`."""
    if count() == 1:
        return [value]
    values: list[Any] = [None] * count()
    dist.all_gather_object(values, value, _hosts(dist.group.WORLD))
    if failure := next((value for value in values if isinstance(value, _Failure)), None):
        raise SharedError(failure.message)
    return values


@contextmanager
def together() -> Iterator[None]:
    """All processes leave this block together, or all raise the error that one of them met.

    Inside it, they may talk through this module only.
    """
    try:
        yield
    except (FewShotError, OSError) as error:
        if count() > 1 and not isinstance(error, SharedError):
            exchange(_Failure(explain(error)))
        raise
    exchange(None)


def share(length: int) -> slice:
    """This process's part of a list. In the order of their ranks, the parts make the whole."""
    return slice(length * rank() // count(), length * (rank() + 1) // count())


def _group_for(tensor: Tensor) -> Any:
    """NCCL refuses a tensor on the host, so that goes between hosts. Every collective on a tensor must ask this."""
    return _hosts(dist.group.WORLD) if tensor.device.type == "cpu" else dist.group.WORLD


def add_up(tensor: Tensor) -> Tensor:
    """Replace `tensor` by the sum of every process's. It may lie on the host or on this process's device."""
    if count() > 1:
        exchange(None)  # Meets a failure, which the next line would wait on for ever.
        dist.all_reduce(tensor, group=_group_for(tensor))
    return tensor


@torch.no_grad()
def copy_from_first(tensors: Iterable[Tensor]) -> None:
    if count() > 1:
        exchange(None)
        for tensor in tensors:
            dist.broadcast(tensor, 0, _group_for(tensor))


def gather(tensor: Tensor, group: Any = None) -> list[Tensor]:
    """Every process's `tensor`, of any shape and type, on this one's device. It is torchmetrics' `dist_sync_fn`."""
    return [part.to(tensor.device) for part in exchange(tensor.cpu())]


def average_gradients(group: Any, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """A hook for DDP that adds in float64, where the order hardly matters.

    DDP regroups gradients after its first step, so a resumed run adds them in another order.
    """
    gradients = bucket.buffer()
    total = dist.all_reduce(gradients.double(), group=group, async_op=True).get_future()
    return total.then(lambda done: gradients.copy_(done.value()[0] / count()))


def largest(*numbers: int) -> list[int]:
    """Each number's maximum over the processes. It is cheap enough for every step, and not for `together`."""
    values = torch.tensor(numbers)
    if count() > 1:
        dist.all_reduce(values, dist.ReduceOp.MAX, _group_for(values))
    return values.tolist()
