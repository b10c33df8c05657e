"""Choosing the photos that each view of the labelling page shows, and describing them for the browser.

A card is a dictionary that describes one photo: its id, its name, its label and the model's likeliest classes.
"""

from collections.abc import Collection, Iterable, Sequence
from itertools import islice
from typing import Any

import numpy as np

from fewshot_gp.labelling.folder import Photo
from fewshot_gp.labelling.session import Session

Card = dict[str, Any]

_GUESSES = 10  # The most predicted classes on a card, which is the number of digit keys.


class Cards:
    """Builds cards from the current labels and the most recently fitted model.

    The model is fitted in the background, so it may have seen fewer labels, other photos and older class names. Its
    rows and classes are therefore mapped to the current photos and names.

    Args:
        session: The running page.
        patience: How many seconds to wait for a fit of the newest labels. With None there is no limit.
    """

    def __init__(self, session: Session, patience: float | None = 0) -> None:
        self._fit = session.fitter.newest(patience)
        inputs = self._fit.inputs
        self._photos = inputs.catalogue.photos
        self._rows = inputs.catalogue.rows
        with session.lock:
            self._now = session.snapshot
            names = [session.store.journal.name_now(name, inputs.step) for name in inputs.classes]
        # The current class name for each column of the fit's probabilities, or None if its class is gone.
        self._names = [name if name in self._now.classes else None for name in names]

    def of(self, photos: Iterable[Photo]) -> list[Card]:
        """Return the cards of these photos."""
        return [self._card(photo) for photo in photos]

    def of_ids(self, photo_ids: Iterable[str]) -> list[Card]:
        """Return the cards of the photos with these ids, except those that have been moved, changed or removed."""
        photos = (self._now.photo(photo_id) for photo_id in photo_ids)
        return self.of(photo for photo in photos if photo is not None and photo.is_unchanged())

    def suggested(self, count: int, pending: Collection[str]) -> list[Card]:
        """Return cards for the photos that are most useful to label, except the `pending` ids, which are queued."""
        fit = self._fit
        decided = [photo.id for photo in (*self._now.labelled, *self._now.skipped)]
        known = {self._rows[photo_id] for photo_id in (*pending, *decided) if photo_id in self._rows}
        known -= {*fit.inputs.labels, *fit.inputs.skipped}
        picks = [self._photos[row] for row in fit.pile.suggest(count, list(known)).tolist()]
        picks = [photo for photo in picks if self._is_offered(photo)]
        if not picks:  # The fit may not know yet of new photos, or of labels that were taken back.
            others = (photo for photo in self._now.catalogue.photos if photo.id not in pending)
            picks = list(islice(filter(self._is_offered, others), count))
        return self.of(picks)

    def likeliest(self, name: str, count: int) -> list[Card]:
        """Return cards for the unlabelled photos that are predicted to be of class `name`, most confident first.

        Photos for which the user has ruled that class out are omitted. A photo that is predicted to be of a common
        class, but looks like a rare class when classified on its own, is listed last under the rare class instead.
        """
        probabilities = self._fit.probabilities
        columns = [column for column, own in enumerate(self._names) if own == name]
        if probabilities is None or not columns:
            return []
        rows = np.flatnonzero(np.isin(probabilities.argmax(1), columns) & (np.ptp(probabilities, axis=1) > 0))
        rows = rows[np.argsort(-probabilities[rows].max(1), kind="stable")]
        suspects = self._fit.rare_suspects
        names = {self._fit.inputs.classes[column] for column in columns}
        ordered = [row for row in rows.tolist() if row not in suspects]
        ordered += [row for row, (rare_class, _) in suspects.items() if rare_class in names]
        photos = (self._photos[row] for row in ordered if row not in self._fit.inputs.labels)
        offered = (x for x in photos if self._is_offered(x) and name not in self._now.record(x).left_out_of)
        return self.of(islice(offered, count))

    def doubted(self) -> list[Card]:
        """Return cards for the photos that look mislabelled, worst first, with the likelier class as `proposal`."""
        fit = self._fit
        names = dict(zip(fit.inputs.classes, self._names, strict=True))
        cards = []
        for row, likelier, probability in [] if fit.probabilities is None else fit.pile.doubted():
            if row >= len(self._photos):  # It is an image of the model that the page started from.
                continue
            photo = self._photos[row]
            record = self._now.record(photo)
            is_same_label = record.label is not None and record.label == names[fit.inputs.labels[row]]
            if is_same_label and not record.is_confirmed and names[likelier] not in (None, record.label):
                cards.append(self._card(photo) | {"proposal": [names[likelier], probability]})
        return cards

    def for_review(self, part: str, name: str | None) -> Sequence[Photo]:
        """Return the photos for one part of the review view.

        `part` is `skipped` for the skipped photos, or `replaced` for those whose file has replaced a labelled photo.
        Any other value gives the photos labelled `name`, or all labelled photos if `name` is None, latest first.
        """
        if part == "skipped":
            return self._now.skipped
        if part == "replaced":
            return list(self._now.replaced)
        return [photo for photo in reversed(self._now.labelled) if name in (None, self._now.record(photo).label)]

    def _is_offered(self, photo: Photo) -> bool:
        return self._now.is_open(photo) and photo.is_unchanged()

    def _card(self, photo: Photo) -> Card:
        record = self._now.record(photo)
        return {
            "id": photo.id,
            "name": photo.name,
            "label": record.label,
            "is_skipped": record.is_skipped,
            "is_confirmed": record.is_confirmed,
            "left_out_of": record.left_out_of,
            "earlier_label": self._now.replaced.get(photo),
            "guesses": self._guesses(photo),
            "rare_class": self._rare_class(photo),
        }

    def _rare_class(self, photo: Photo) -> tuple[str, float] | None:
        """Return the rare class that the photo looks like when classified on its own, and its probability, or None."""
        suspect = self._fit.rare_suspects.get(self._rows.get(photo.id, -1))
        if suspect is None:
            return None
        name = self._names[self._fit.inputs.classes.index(suspect[0])]
        return None if name is None else (name, round(suspect[1], 4))

    def _guesses(self, photo: Photo) -> list[tuple[str, float]]:
        """Return the likeliest classes and their probabilities, or none if the fit has no opinion on the photo."""
        row = self._rows.get(photo.id)
        if self._fit.probabilities is None or row is None or row in self._fit.inputs.labels:
            return []
        probabilities = self._fit.probabilities[row]
        if np.ptp(probabilities) == 0:
            return []
        by_name: dict[str, float] = {}
        for name, probability in zip(self._names, probabilities.tolist(), strict=True):
            if name is not None:
                by_name[name] = by_name.get(name, 0) + probability
        likeliest = sorted(by_name, key=by_name.__getitem__, reverse=True)[:_GUESSES]
        return [(name, round(by_name[name], 4)) for name in likeliest]
