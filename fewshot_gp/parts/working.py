"""Working through one process's share of a list, and writing parts on the way."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fewshot_gp._util.files import atomic
from fewshot_gp._util.locks import locked
from fewshot_gp._util.progress import progress
from fewshot_gp.errors import FewShotError
from fewshot_gp.parts.folder import PartsFolder
from fewshot_gp.parts.listing import ImageList
from fewshot_gp.parts.tables import write_rows

log = logging.getLogger(__name__)

_MOST_ROWS = 4096
# A part is written once it has taken this share of the time so far, within these limits. A kill loses no more.
_SHARE_OF_THE_TIME = 0.05
_SECONDS = (1, 120)


class Work(NamedTuple):
    """What a command does with each image.

    Attributes:
        header: The headings of its columns, of which the first is `path`.
        rows: Yields the cells of each of some images.
        model: A digest of the model or the encoders.
        settings: All else that decides the rows, as JSON values.
    """

    header: Sequence[str]
    rows: Callable[[Iterator[Path]], Iterator[Sequence[Any]]]
    model: str
    settings: dict[str, Any]


def work_through(work: Work, images: ImageList, share: range, folder: PartsFolder, form: str, batch_size: int) -> None:
    """Write the parts that a share of the list still lacks. Finished images are not read.

    Args:
        work: What to do with each image.
        images: The whole list.
        share: The positions in it that this process is to do.
        folder: Where the parts go.
        form: Their format.
        batch_size: A part ends only after a whole number of batches of this size.
    """
    if not share:
        return
    refusal = f"Another process is writing these rows into {folder.path}. Give each its own --shard."
    with locked(folder.path / f".rows-{share.start}.lock", refusal):
        gaps = folder.gaps(share)
        done = len(share) - sum(map(len, gaps))
        if done:
            log.info(f"{done:,} of the {len(share):,} images are done already.")
        with progress("Working", "image", total=len(share) - done) as bar:
            for gap in gaps:
                for rows, cells in _parts(work, images, gap, batch_size):
                    with atomic(folder.part(rows, form)) as scratch:
                        write_rows(scratch, form, work.header, cells)
                    bar.update(len(rows))


def _parts(work: Work, images: ImageList, gap: range, batch_size: int) -> Iterator[tuple[range, list[Any]]]:
    """Yield the positions and the cells of each part of a `gap`."""
    began = last = time.monotonic()
    cells = []
    for end, row in enumerate(work.rows(images.paths(gap)), gap.start + 1):
        cells.append(row)
        now = time.monotonic()
        seconds = min(max(_SECONDS[0], _SHARE_OF_THE_TIME * (now - began)), _SECONDS[1])
        if end == gap.stop or (end % batch_size == 0 and (now - last >= seconds or len(cells) >= _MOST_ROWS)):
            # A disk that is not mounted would otherwise give a finished job of nothing but errors.
            if len(cells) >= min(batch_size, images.images) and not any(Path(own[0]).exists() for own in cells):
                raise FewShotError(
                    f"{cells[0][0]} is not there, and nor are the {len(cells) - 1:,} images after it. "
                    "Is their disk mounted? The same command carries on once they are."
                )
            yield range(end - len(cells), end), cells
            cells = []
            last = time.monotonic()
