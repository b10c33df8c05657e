"""Merging a label file that another program saved with the labels that the page has gained since it was opened.

It is a three-way merge. What differs between the saved file and the version that the editor had before is the user's
edit, and that alone is applied to today's labels.
"""

import secrets
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from fewshot_gp.labelling.journal import Journal
from fewshot_gp.labelling.label_file import Content
from fewshot_gp.labelling.state import Columns, Record, Row, Rows, Save, State, Step


class Merge(NamedTuple):
    """A merge that is ready for the journal.

    Attributes:
        step: It applies the edit.
        added: How many labels the edit adds.
        changed: How many it changes.
        removed: How many it removes.
        kept: How many of the page's labels are kept although the saved file lacked them, or had older ones.
    """

    step: Step
    added: int
    changed: int
    removed: int
    kept: int


def new_key() -> str:
    """Return a key for a new record."""
    return secrets.token_hex(6)


def merge(journal: Journal, content: Content) -> Merge:
    """Work out what a saved file changes in the journal's state. The journal itself is not changed."""
    state = journal.state
    named = journal.number_of(content.revision)
    revision = _most_similar_revision(journal, content.rows) if named is None else named
    then = journal.state_at(revision)
    base = _base(then.rows(), _earlier_saves(journal, named), content.rows)

    def class_now(name: str | None) -> str | None:
        if name is not None and name in then.classes:
            return journal.name_now(name, revision) or name
        return name

    keys = state.keys_by_path()
    saved: Rows = {}
    records: dict[str, Record] = {}
    for path, before in base.items():
        if path not in content.rows and before.record in state.records:
            unlabelled = _with_label(state.records[before.record], None, journal.next_number)
            records[before.record] = replace(unlabelled, has_row=False)
    for path, row in content.rows.items():
        old = base.get(path)
        key = old.record if old else keys.get(path) or new_key()
        saved[path] = row._replace(record=key)
        if old is not None and _is_same(old, row):
            continue
        if key not in state.records:
            key = keys.get(path, key)
        record = state.records.get(key, Record(path))
        if _is_relabelled(old, row, then):
            record = _with_label(record, class_now(row.label), journal.next_number)
        records[key] = replace(record, has_row=True, cells=_merged_cells(record, old, row))

    records = {key: record for key, record in records.items() if record != state.records.get(key)}
    after = state.records | records
    save = Save(revision, named is not None, _differences(then.rows(), saved))
    step = Step("save", dict(records), columns=_merged_columns(state.columns, content.columns, after), save=save)

    pairs = [(state.records.get(key, Record("")).label, record.label) for key, record in records.items()]
    in_file = {row.record: class_now(row.label) for row in saved.values()}
    return Merge(
        step,
        added=sum(old is None and new is not None for old, new in pairs),
        changed=sum(None not in (old, new) and old != new for old, new in pairs),
        removed=sum(old is not None and new is None for old, new in pairs),
        kept=sum(
            row.label is not None and row.record not in records and in_file.get(row.record) != row.label
            for row in state.rows().values()
        ),
    )


def _base(opened: Rows, earlier_saves: list[Rows], saved: Rows) -> Rows:
    """Return the version that the editor held before this edit: the one that it opened, or one that it has saved."""
    if not earlier_saves:
        return opened
    if not count_differences(earlier_saves[-1], saved):
        return earlier_saves[-1]
    # A file that equals an older version again has had an edit taken back, so that version is not its base.
    versions = [rows for rows in (*reversed(earlier_saves), opened) if count_differences(rows, saved)]
    return min(versions, key=lambda rows: count_differences(rows, saved))


def _earlier_saves(journal: Journal, named: int | None) -> list[Rows]:
    """Return the files that were saved from the same revision before, the latest last."""
    saves = [step.save for step in journal.steps if step.save and step.save.is_named and step.save.revision == named]
    opened = journal.state_at(named).rows() if saves and named is not None else {}
    return [{path: row for path, row in {**opened, **save.differences}.items() if row is not None} for save in saves]


def _most_similar_revision(journal: Journal, saved: Rows) -> int:
    """Return the step whose rows differ least from a file that names no revision. Of equals, take the latest."""
    distances = list(_distances(journal, saved))
    return min(reversed(range(len(distances))), key=distances.__getitem__)


def _distances(journal: Journal, saved: Rows) -> Iterator[int]:
    """Yield how many rows differ from the saved ones after each step, from step 0 on."""
    state = State()
    rows: Rows = {}
    differing = set(saved)
    yield len(differing)
    for step in journal.steps:
        before = State({key: state.records[key] for key in step.records if key in state.records}).rows()
        state.apply(step)
        after = State({key: record for key, record in step.records.items() if record}).rows()
        for path in before:
            del rows[path]
        rows |= after
        for path in {*before, *after}:
            if _is_same(rows.get(path), saved.get(path)):
                differing.discard(path)
            else:
                differing.add(path)
        yield len(differing)


def count_differences(first: Rows, second: Rows) -> int:
    """Return how many paths have another label or other cells in the two, or a row in only one of them."""
    return sum(not _is_same(first.get(path), second.get(path)) for path in {*first, *second})


def _is_same(first: Row | None, second: Row | None) -> bool:
    if first is None or second is None:
        return first is second
    return first.label == second.label and first.cells == second.cells


def _differences(revision: Rows, saved: Rows) -> dict[str, Row | None]:
    return {path: saved.get(path) for path in {**revision, **saved} if revision.get(path) != saved.get(path)}


def _is_relabelled(old: Row | None, new: Row, then: State) -> bool:
    """Return whether the user changed the label. A spreadsheet turns 007 into 7 and true into TRUE by itself."""
    if old is None or old.label is None:
        return new.label is not None
    if new.label is None or new.label in then.classes:
        return new.label != old.label
    return _as_in_a_spreadsheet(new.label) != _as_in_a_spreadsheet(old.label)


def _as_in_a_spreadsheet(label: str) -> str | float:
    if label.upper() in ("TRUE", "FALSE"):
        return label.upper()
    is_number = label.replace(".", "", 1).isdecimal()
    return float(label) if is_number else label


def _with_label(record: Record, label: str | None, number: int) -> Record:
    if label == record.label:
        return record
    return replace(record, label=label, is_skipped=False, is_confirmed=False, labelled_at=number, changed_at=number)


def _merged_cells(record: Record, old: Row | None, new: Row) -> dict[str, str]:
    """Return the record's other cells, with those changed that the user changed."""
    cells = dict(record.cells) if record.has_row else dict(new.cells)
    before = old.cells if old else {}
    for heading in {*before, *new.cells}:
        if before.get(heading) != new.cells.get(heading):
            cells[heading] = new.cells.get(heading, "")
    return {heading: text for heading, text in cells.items() if text}


def _merged_columns(known: Columns, saved: Columns, records: dict[str, Record]) -> Columns:
    """Return the saved file's columns, and then any others that still hold text."""
    in_use = {heading for record in records.values() if record.has_row for heading in record.cells}
    others = [heading for heading in known.names if heading in in_use and heading not in saved.names]
    return saved._replace(names=(*saved.names, *others))
