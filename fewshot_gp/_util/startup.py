"""What a command does around its first import of torch."""

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def heavy_imports() -> Iterator[None]:
    """The garbage collector would spend a quarter of their time on a million objects that live until the end."""
    # Huge pages spare a CPU most page faults on large tensors. torch reads this once.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    if "torch" in sys.modules or not gc.isenabled():  # Another program's process, whose objects are its own affair.
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
