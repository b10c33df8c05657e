"""One style of progress bar for all long work."""

import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

from fewshot_gp import ranks


def progress(description: str, unit: str, items: Iterable[Any] | None = None, **options: Any) -> tqdm:
    """A bar that appears only once the work has taken a second. `options` are tqdm's."""
    # A job's log keeps every refresh, so refresh rarely there.
    interval = 0.2 if sys.stderr.isatty() else 5.0
    options["disable"] = options.get("disable") or not ranks.is_first()
    return tqdm(items, desc=description, unit=unit, delay=1, mininterval=interval, dynamic_ncols=True, **options)
