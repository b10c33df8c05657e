"""Makes gloo refuse what NCCL refuses, so that a machine without GPUs can test where collectives put their tensors."""

import inspect
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch
import torch.distributed as dist

_COLLECTIVES = ("allreduce", "broadcast", "allgather", "reduce", "gather", "scatter", "reduce_scatter", "send", "recv")
# Here every tensor is on the host. These callers' tensors follow the model, so on a GPU they would be on it.
_FOLLOW_THE_DEVICE = ("pytorch_lightning", "lightning_fabric", "torch.nn.parallel")


def _tensors(values):
    for value in values:
        if isinstance(value, list):
            yield from _tensors(value)
        elif isinstance(value, torch.Tensor):
            yield value


def _follows_the_device():
    frame = inspect.currentframe()
    while frame.f_globals["__name__"].startswith((__name__, "torch.distributed")):
        frame = frame.f_back
    return frame.f_globals["__name__"].startswith(_FOLLOW_THE_DEVICE) or frame.f_code.co_name == "average_gradients"


def _strict(collective):
    def call(group, *args, **options):
        on_host = any(tensor.device.type == "cpu" for tensor in _tensors(args))
        if group is dist.group.WORLD and on_host and not _follows_the_device():
            raise RuntimeError("No backend type associated with device type cpu")
        return collective(group, *args, **options)

    return call


@contextmanager
def refusing_host_tensors():
    """Inside, the default group of this process takes no tensor that lies on the host."""
    with ExitStack() as stack:
        for name in _COLLECTIVES:
            stack.enter_context(patch.object(dist.ProcessGroup, name, _strict(getattr(dist.ProcessGroup, name))))
        yield
