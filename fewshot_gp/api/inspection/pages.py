"""A detector's answers as HTML that holds its own pictures, with each heat map drawn over its image."""

import heapq
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from fewshot_gp._util.templates import html_template
from fewshot_gp.api.explaining.pages import data_url
from fewshot_gp.api.explaining.sheet import MOST_BYTES, Sheet
from fewshot_gp.api.inspection.answers import Inspection
from fewshot_gp.api.inspection.inspector import Inspector, describe_threshold
from fewshot_gp.images.reading import UnreadableImage, read_header, read_image
from fewshot_gp.images.scans import Scans

_SIDE = 320
_IN_A_NOTEBOOK = 24
_UNREADABLE_SHOWN = 48
_SPARE_BYTES = 100_000  # For the page around the cards.
# The colours by a patch's score relative to the threshold: clear well below it, yellow at it, and red far above.
_RATIOS = (0.7, 1.0, 1.6)
_COLOURS = np.array([[255, 230, 0, 0], [255, 200, 0, 110], [230, 20, 20, 170]])


def overlay(image: Image.Image, answer: Inspection) -> Image.Image:
    """Return an RGB `image` with the heat map of its `answer` drawn over it."""
    assert answer.threshold is not None
    ratios = answer.heat_map_at(image.size) / max(answer.threshold, 1e-9)
    ratios /= max(1, ratios.max() / (2 * _RATIOS[-1]))  # A gross defect would otherwise colour all around it.
    channels = [np.interp(ratios, _RATIOS, channel) for channel in _COLOURS.T]
    colours = Image.fromarray(np.stack(channels, -1).astype(np.uint8))
    return Image.alpha_composite(image.convert("RGBA"), colours).convert("RGB")


def macros() -> Any:
    """Return the macros of this folder's pages.html.jinja, which give HTML when called."""
    return html_template("api", "inspection/pages.html.jinja").module


def card(page: Any, answer: Inspection, image: Image.Image | None) -> str:
    """Return the HTML of one `answer` from the macros `page`, with its `image` if that is at hand."""
    if image is None:
        return page.card(answer, None, None)
    scale = _SIDE / max(image.size)
    small = image.resize([max(1, round(side * scale)) for side in image.size])
    return page.card(answer, data_url(small, _SIDE), data_url(overlay(small, answer), _SIDE))


def picture_of(answer: Inspection, scans: Scans) -> Image.Image | None:
    """Read an `answer`'s image with these `scans`. Returns None if it was in memory or cannot be read."""
    if answer.path is None or answer.error is not None:
        return None
    path = Path(answer.path)
    try:
        return read_image(path, read_header(path, scans).reduction(_SIDE), scans)
    except UnreadableImage:
        return None  # Its card says that the picture is missing.


@dataclass(frozen=True)
class DefectMap:
    """Where one image is strange.

    Attributes:
        answer: The detector's answer.
        image: The image, as it was read.
    """

    answer: Inspection
    image: Image.Image

    @property
    def heat_map(self) -> np.ndarray:
        """How strange the image is at each pixel, [height, width], on about the scale of the answer's `threshold`."""
        return self.answer.heat_map_at(self.image.size)

    def overlay(self) -> Image.Image:
        """Return the image with its heat map drawn over it: yellow at the threshold, and red well above."""
        return overlay(self.image, self.answer)

    def _repr_html_(self) -> str:
        page = macros()
        return str(page.cards([card(page, self.answer, self.image)], 1))


class Inspections(list[Inspection]):
    """A list of a detector's `answers`, which a notebook shows with pictures that are read with these `scans`."""

    def __init__(self, answers: Iterable[Inspection], scans: Scans) -> None:
        super().__init__(answers)
        self._scans = scans

    def _repr_html_(self) -> str:
        page = macros()
        return str(page.cards([card(page, x, picture_of(x, self._scans)) for x in self[:_IN_A_NOTEBOOK]], len(self)))


def inspection_sheet(model: Inspector, answers: Iterable[Inspection], most: int) -> Sheet:
    """Build a page with the heat maps of the strangest images.

    Args:
        model: The model that gave the answers.
        answers: All of them. Only those that are shown are held in memory.
        most: The most cards. There are fewer if the page would pass `MOST_BYTES`.
    """
    counts: Counter[str] = Counter()
    unreadable: list[Inspection] = []

    def readable() -> Iterator[Inspection]:
        for answer in answers:
            counts[answer.label or "unreadable"] += 1
            if answer.error is None:
                counts.update(read=1, flagged=answer.anomalous)
                yield answer
            elif len(unreadable) < _UNREADABLE_SHOWN:
                unreadable.append(answer)

    chosen = heapq.nlargest(most, readable(), key=lambda answer: answer.score or 0)
    page = macros()
    room = MOST_BYTES - _SPARE_BYTES
    cards = []
    for answer in chosen:
        html = card(page, answer, picture_of(answer, model.scans))
        room -= len(html)
        if room < 0:
            break
        cards.append(html)
    summary = f"The page shows {len(cards):,} of {counts['read']:,} images, and {counts['flagged']:,} are flagged."
    if len(cards) < len(chosen):
        summary += f" It stops at {MOST_BYTES / 10**6:g} MB, and a .csv file holds them all."
    elif len(cards) < counts["read"]:
        summary += " Raise --cards to see more."
    threshold = describe_threshold(model.detector, model.detector.alarm())
    html = page.sheet(cards, summary, threshold, unreadable, counts["unreadable"])
    return Sheet(str(html), {Path(str(answer.path)) for answer in chosen[: len(cards)]}, summary)
