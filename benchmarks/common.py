"""What the benchmarks share."""

import os
import time
from collections.abc import Callable

os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # As the commands do; torch reads it once.

import torch

from fewshot_gp.records import Examples, Features


class Targets:
    """Prints each check, and exits with 1 if any was missed."""

    def __init__(self) -> None:
        self.missed = 0

    def check(self, name: str, value: float, *, at_least: float | None = None, at_most: float | None = None) -> None:
        met = (at_least is None or value >= at_least) and (at_most is None or value <= at_most)
        self.missed += not met
        goal = ", ".join(f"at {side} {x:g}" for side, x in (("least", at_least), ("most", at_most)) if x is not None)
        print(f"{'met   ' if met else 'MISSED'} {name}: {value:.3f} ({goal})", flush=True)

    def finish(self) -> None:
        raise SystemExit(1 if self.missed else 0)


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def synthetic(rows: int, classes: int, widths: list[int], seed: int = 0) -> Examples:
    """Overlapping Gaussian classes with a weak prior. The centres are fixed, so another seed gives test rows."""
    fixed, random = torch.Generator().manual_seed(1234), torch.Generator().manual_seed(seed)
    labels = torch.arange(rows) % classes
    encoded = []
    for width in widths:
        centres, mixing = torch.randn(classes, 64, generator=fixed), torch.randn(64, width, generator=fixed) / 8
        latent = centres[labels] + 2.5 * torch.randn(rows, 64, generator=random)
        encoded.append(torch.randn(rows, width, generator=random).addmm_(latent, mixing))
    prior = torch.randn(rows, classes, generator=random).mul_(0.02)
    prior[torch.arange(rows), labels] += 0.04
    return Examples(Features(tuple(encoded), prior), labels, classes)
