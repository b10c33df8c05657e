"""The labels matched to the photos at one moment, which is what the page's views are made from."""

from fewshot_gp.labelling.catalogue import Catalogue
from fewshot_gp.labelling.classes import class_name, same_name
from fewshot_gp.labelling.fitting import Inputs
from fewshot_gp.labelling.folder import Photo
from fewshot_gp.labelling.state import Record
from fewshot_gp.labelling.store import LabelStore


class Snapshot:
    """An immutable view of the photos and their labels, which any thread may read without a lock.

    Attributes:
        catalogue: The photos.
        step: The number of the latest step in the journal, the log of changes to the labels.
        classes: The keyboard shortcut digit of each class, by its name.
        records: What the user has said about each photo, by the photo's id.
        labelled: The labelled photos, the latest last.
        skipped: The skipped photos.
        replaced: The unlabelled photos whose file has replaced a labelled photo, each with that photo's label.
        unmatched: The labelled records that have no photo in the pile.
        earlier_names: The present name of each class of the model that the page started from, unless it was deleted.
    """

    def __init__(self, store: LabelStore, catalogue: Catalogue) -> None:
        self.catalogue = catalogue
        self.step = len(store.journal.steps)
        self.classes = store.classes
        start = catalogue.images.start
        self.earlier_names = {}
        for name in () if start is None else start.train.classes:
            if now := same_name(store.journal.name_now(class_name(name), 0) or "", self.classes):
                self.earlier_names[name] = now
        self.records: dict[str, Record] = {}
        self.labelled: list[Photo] = []
        self.skipped: list[Photo] = []
        self.unmatched: list[Record] = []
        set_aside: dict[Photo, str] = {}
        for record in sorted(store.records.values(), key=lambda record: record.labelled_at):
            photo = catalogue.by_path.get(record.path)
            if photo is None:
                if record.label is not None and not record.is_set_aside:
                    self.unmatched.append(record)
            elif record.is_set_aside:
                if record.label is not None:
                    set_aside[photo] = record.label
            else:
                self.records[photo.id] = record
                if record.label is not None:
                    self.labelled.append(photo)
                elif record.is_skipped:
                    self.skipped.append(photo)
        self.replaced = {photo: label for photo, label in set_aside.items() if self.is_open(photo)}

    def photo(self, photo_id: str) -> Photo | None:
        """Return the photo with this id, or None if the pile no longer has it."""
        row = self.catalogue.rows.get(photo_id)
        return None if row is None else self.catalogue.photos[row]

    def record(self, photo: Photo) -> Record:
        """Return what the user has said about a photo, which may be nothing."""
        return self.records.get(photo.id) or Record(photo.listed_as)

    def is_open(self, photo: Photo) -> bool:
        """Return whether a photo is in the pile, and is neither labelled nor skipped."""
        record = self.record(photo)
        return photo.id in self.catalogue.rows and record.label is None and not record.is_skipped

    def inputs(self) -> Inputs:
        """Return what a model is fitted on."""
        rows = self.catalogue.rows
        labels = {rows[photo.id]: str(self.records[photo.id].label) for photo in self.labelled}
        skipped = {rows[photo.id] for photo in self.skipped}
        suggested = {rows[photo.id] for photo in self.labelled if self.records[photo.id].is_suggested}
        ruled_out: dict[str, set[int]] = {name: set() for name in self.classes}
        for photo_id, record in self.records.items():
            if record.label is None:
                for name in ruled_out.keys() & record.left_out_of:
                    ruled_out[name].add(rows[photo_id])
        images = self.catalogue.images
        return Inputs(
            images,
            list(self.classes),
            labels,
            suggested,
            skipped,
            ruled_out,
            self.earlier_names,
            self.catalogue,
            self.step,
        )
