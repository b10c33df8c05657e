"""Answers with several labels as HTML that holds its own pictures."""

import heapq
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from fewshot_gp._util.templates import html_template
from fewshot_gp.api.explaining.pages import Thumbnails
from fewshot_gp.api.explaining.sheet import MOST_BYTES, Sheet
from fewshot_gp.api.tagging.answers import MultiLabelAnswer
from fewshot_gp.api.tagging.tagger import Tagger

_SIDE = 224
_IN_A_NOTEBOOK = 24
_SPARE_BYTES = 10_000  # For the page around the cards.


def macros() -> Any:
    """Return the macros of this folder's pages.html.jinja, which give HTML when called."""
    return html_template("api", "tagging/pages.html.jinja").module


def thumbnails_of(tagger: Tagger) -> Thumbnails:
    """Return what makes the pictures on the cards of a `tagger`'s answers."""
    return Thumbnails(tagger.model.scans, tagger.model.example_files, _SIDE)


def need_of_a_look(answer: MultiLabelAnswer) -> tuple[bool, bool, int, float]:
    """Return a key that is the higher the more an `answer` needs a person's look."""
    return answer.error is None, answer.abstain, len(answer.doubtful), answer.uncertainty or 0


class MultiLabelAnswers(list[MultiLabelAnswer]):
    """A list of the `answers` of a `tagger`, which a notebook shows with pictures."""

    def __init__(self, answers: Iterable[MultiLabelAnswer], tagger: Tagger) -> None:
        super().__init__(answers)
        self._thumbnails = thumbnails_of(tagger)

    def _repr_html_(self) -> str:
        page = macros()
        return str(
            page.cards([page.card(x, self._thumbnails.of_file(x.path)) for x in self[:_IN_A_NOTEBOOK]], len(self))
        )


def tag_sheet(tagger: Tagger, answers: Iterable[MultiLabelAnswer], most: int) -> Sheet:
    """Build a page of the answers that most need a look.

    Args:
        tagger: The model that gave the answers.
        answers: All of them. Only those that are shown are held in memory.
        most: The most cards. There are fewer if the page would pass `MOST_BYTES`.
    """
    counts: Counter[str] = Counter()

    def counted() -> Iterator[MultiLabelAnswer]:
        for answer in answers:
            counts.update(images=1, abstained=answer.abstain, unreadable=answer.error is not None)
            yield answer

    page = macros()
    thumbnails = thumbnails_of(tagger)
    room = MOST_BYTES - _SPARE_BYTES
    cards = []
    for answer in heapq.nlargest(most, counted(), key=need_of_a_look):
        html = page.card(answer, thumbnails.of_file(answer.path))
        room -= len(html)
        if room < 0:
            break
        cards.append(html)
    summary = f"The page shows {len(cards):,} of {counts['images']:,} images, and {counts['abstained']:,} need a look."
    if counts["unreadable"]:
        summary += f" Of those, {counts['unreadable']:,} cannot be read."
    return Sheet(str(page.sheet(cards, summary)), thumbnails.files, summary)
