"""Every use of a private name of torch or Lightning. Each has a test that fails when the library changes it."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def scale_each(tensors: Sequence[Tensor], factor: Tensor) -> Sequence[Tensor]:
    """Return each of `tensors` times `factor`, in one launch on a GPU."""
    return torch._foreach_mul(list(tensors), factor)


def move_each_towards(tensors: list[Tensor], ends: list[Tensor], share: float) -> None:
    """Interpolate each tensor in place towards its counterpart in `ends`, by the fraction `share`, in one GPU call."""
    torch._foreach_lerp_(tensors, ends, share)


def cpu_has_bfloat16() -> bool:
    """Return whether the CPU has instructions for bfloat16. Every CPU with AMX does."""
    return torch.cpu._is_avx512_bf16_supported()


def cpu_has_matrix_units() -> bool:
    """Return whether the CPU has Intel's Advanced Matrix Extensions (AMX)."""
    return torch.cpu._is_amx_tile_supported()


def has_communication_hook(ddp: Any) -> bool:
    """Return whether `ddp` has a hook for its gradients already. torch refuses a second one."""
    return bool(ddp._comm_hooks)


def is_plain_ddp(strategy: Any) -> bool:
    """Return whether a `DDPStrategy` launches its processes as subprocesses and does not synchronise batch norm."""
    return strategy._start_method == "popen" and not strategy._layer_sync


def leave_signals_alone(trainer: Any) -> None:
    """Keep `trainer` from handling signals. Its handlers talk to other processes in mid-step, and exit with 0."""
    trainer._signal_connector.register_signal_handlers = lambda: None


def first_training_batch(trainer: Any) -> Any:
    """Return the first batch of the loader that `trainer` is about to fit on, or None if it is empty."""
    loader = trainer.fit_loop._data_source.dataloader()
    return next(iter(loader), None)


class WithoutSeeding:
    """A mixin that stops `LightningCLI` from choosing a random seed when `seed_everything` is not configured.

    List it before `LightningCLI` among the base classes.
    """

    def _set_seed(self) -> None:
        """Do nothing, since the subclass sets the seed."""


class EagerLBFGS(torch.optim.LBFGS):
    """L-BFGS without the wrappers that hide two methods from torch's compiler, which takes a second to import."""

    add_param_group = inspect.unwrap(torch.optim.LBFGS.add_param_group)
    zero_grad = inspect.unwrap(torch.optim.LBFGS.zero_grad)


def antialiased_resizes() -> list[Any]:
    """Return the operators behind `interpolate(..., antialias=True)`, as torch's exporter meets them."""
    return [torch.ops.aten._upsample_bilinear2d_aa.vec, torch.ops.aten._upsample_bicubic2d_aa.vec]
