"""Refusing a job that cannot fit, before it starts. `benchmarks/ensemble_memory.py` checks the estimates."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from fewshot_gp._util.former_names import former_names
from fewshot_gp.errors import FewShotError
from fewshot_gp.records import Examples

_GIB = 2**30
# A container's limit, in version 2 and version 1 of Linux's control groups.
_LIMIT_FILES = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@former_names("bytes_a_number")
class ProblemSize(NamedTuple):
    """`widths` has one entry an encoder: 0 while it is not yet known."""

    rows: int
    validation_rows: int
    classes: int
    widths: Sequence[int]
    itemsize: int = 4

    @staticmethod
    def of(train: Examples, validation: Examples | None) -> "ProblemSize":
        widths = [x.shape[1] for x in train.features.encoded]
        return ProblemSize(
            len(train.labels), 0 if validation is None else len(validation.labels), train.classes, widths
        )


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        held = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + held
    limits = [
        text for path in map(Path, _LIMIT_FILES) if path.exists() and (text := path.read_text().strip()).isdigit()
    ]
    return min([psutil.virtual_memory().available, *map(int, limits)])


def require_memory(needed: int, job: str, remedy: str, device: torch.device) -> None:
    if needed > (free := free_bytes(device)):
        raise FewShotError(
            f"{job} needs about {needed / _GIB:,.1f} GiB of memory, but {free / _GIB:,.1f} GiB is free on {device}. "
            f"{remedy}"
        )


def require_fit(needed: int, size: ProblemSize, device: torch.device) -> None:
    job = f"Fitting {size.rows + size.validation_rows:,} rows of {size.classes:,} classes"
    require_memory(needed, job, "Memory grows with the square of the rows: use fewer shots or encoders.", device)
