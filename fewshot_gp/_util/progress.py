"""What long work shows: one style of progress bar, and no repeated messages."""

import logging
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm

from fewshot_gp._util import ranks


def progress(description: str, unit: str, items: Iterable[Any] | None = None, **options: Any) -> tqdm:
    """A bar that appears only once the work has taken a second. `options` are tqdm's."""
    # A job's log keeps every refresh, so refresh rarely there.
    interval = 0.2 if sys.stderr.isatty() else 5.0
    options["disable"] = options.get("disable") or not ranks.is_first()
    return tqdm(items, desc=description, unit=unit, delay=1, mininterval=interval, dynamic_ncols=True, **options)


@contextmanager
def without_messages() -> Iterator[None]:
    """For work that would only repeat what has been logged. Errors still show."""
    log = logging.getLogger("fewshot_gp")
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)
