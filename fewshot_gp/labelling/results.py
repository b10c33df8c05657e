"""Saving the results of labelling: a model, a table of predictions, and copies of the photos sorted by class.

No existing file is replaced, and no photo is changed.
"""

import csv
import re
import shutil
import threading
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fewshot_gp._util.files import atomic, free_name
from fewshot_gp._util.permissions import closed_to, take_away
from fewshot_gp._util.text import to_cell
from fewshot_gp.data.own.restoring import class_headings
from fewshot_gp.errors import FewShotError, choose
from fewshot_gp.labelling.fitting import Inputs, PileFit
from fewshot_gp.labelling.folder import COPIES_MARK
from fewshot_gp.labelling.notices import counted
from fewshot_gp.labelling.session import Session

_DEVICES = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?", re.IGNORECASE)  # Reserved names on Windows.
_LONGEST_FOLDER_NAME = 200  # In bytes.
_COLUMNS = [
    *("path", "label", "confidence", "checked", "guess", "calibrated", "transductive", "error", "full_path"),
    *("abstain", "rare_class"),
]
_TO_CHECK = "to check"


class _Saved(NamedTuple):
    place: Path
    inputs: Inputs
    remarks: list[str]


class Results:
    """Saves a session's results, and remembers which labels each was saved from.

    No result can be read by more users than the pile's folder and its label file can.
    """

    def __init__(self, session: Session) -> None:
        self._session = session
        self._out = session.folder.out
        self._saving = threading.Lock()
        self._saved: dict[str, _Saved] = {}

    def save(self, kind: str) -> None:
        """Save the `model`, the `predictions` or the sorted `copies`, from every label so far."""
        write = choose("result", kind, {"model": self._model, "predictions": self._table, "copies": self._copies})
        session = self._session
        with self._saving:
            session.look_at_file()
            session.look_at_folder()
            fit = session.fitter.newest(patience=None)
            if fit.probabilities is None:
                raise FewShotError("Add two classes or more first.")
            remarks = []
            if unmatched := len(session.snapshot.unmatched):
                remarks.append(f"Left out {counted(unmatched, 'label')} without a photo.")
            if not fit.pile.calibrated:
                remarks.append("It is uncalibrated, since not every class has a label.")
            if not self._out.exists():
                self._out.mkdir(parents=True)
                self._make_private(self._out)
            place = write(fit, fit.probabilities, remarks)
            self._saved = self._saved | {kind: _Saved(place, fit.inputs, remarks)}

    def saved(self) -> dict[str, dict[str, Any]]:
        """Return each kind's latest result: its `place`, `remarks` on it, and whether it `is_current`."""
        now = self._session.fitter.wanted
        return {
            kind: {"place": str(place), "remarks": remarks, "is_current": _give_same_results(inputs, now)}
            for kind, (place, inputs, remarks) in self._saved.items()
        }

    def _make_private(self, path: Path, *more_sources: Path) -> None:
        """Remove the permissions of users who cannot read the photo folder, the label file or `more_sources`."""
        folder = self._session.folder
        take_away(path, closed_to([folder.root, folder.label_file, *more_sources], path))

    def _model(self, fit: PileFit, probabilities: np.ndarray, remarks: list[str]) -> Path:
        model = fit.inputs.images.model(fit.inputs.classes, fit.inputs.labels, fit.inputs.earlier_names)
        with atomic(folder := free_name(self._out / "model")) as scratch:
            model.save(scratch)
            self._make_private(scratch)
        return folder

    def _table(self, fit: PileFit, probabilities: np.ndarray, remarks: list[str]) -> Path:
        """Write the predictions as a label file, in which only the user's own labels count as checked."""
        images = fit.inputs.images
        calibrated = str(fit.pile.calibrated).lower()
        abstains = fit.pile.predict_abstain()
        rows = []
        for row, path in enumerate(images.paths):
            name = fit.inputs.classes[probabilities[row].argmax()]
            cells = {"path": str(path), "label": name, "guess": name, "full_path": str(path.absolute())}
            if row in fit.inputs.labels:
                cells["checked"] = "x"
            else:
                cells |= {"confidence": f"{probabilities[row].max():.6f}", "calibrated": calibrated}
                cells |= {"transductive": "true", "abstain": str(abstains[row]).lower()}
            if row in fit.rare_suspects:
                cells["rare_class"] = fit.rare_suspects[row][0]
            rows.append(cells)
        for path, reason in images.unreadable.items():
            rows.append({"path": str(path), "error": reason, "full_path": str(path.absolute())})

        with atomic(file := free_name(self._out / "predictions.csv")) as scratch:
            scratch.touch()
            self._make_private(scratch)
            with scratch.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as stream:
                writer = csv.DictWriter(stream, [*_COLUMNS, *class_headings(fit.inputs.classes)])
                writer.writeheader()
                writer.writerows({heading: to_cell(text) for heading, text in cells.items()} for cells in rows)
        return file

    def _copies(self, fit: PileFit, probabilities: np.ndarray, remarks: list[str]) -> Path:
        """Copy each photo into its predicted class's folder, keeping its relative path.

        A photo that may be of a rare class goes into that class's `to check` subfolder instead.
        """
        photos = fit.inputs.catalogue.photos
        folders = _folder_names(fit.inputs.classes)
        missing = 0
        with atomic(target := free_name(self._out / "sorted")) as scratch:
            scratch.mkdir()
            self._make_private(scratch, *{photo.path.resolve().parent for photo in photos})
            (scratch / COPIES_MARK).write_text("fewshot-gp label does not count these copies as new photos.\n")
            for row, photo in enumerate(photos):
                if not photo.is_unchanged():
                    missing += 1
                    continue
                folder = scratch / folders[probabilities[row].argmax()]
                if row in fit.rare_suspects:
                    folder = scratch / folders[fit.inputs.classes.index(fit.rare_suspects[row][0])] / _TO_CHECK
                copy = folder / photo.name
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(photo.path, copy)
        if missing:
            remarks.append(f"Left out {counted(missing, 'photo')} that changed or went missing meanwhile.")
        return target


def _give_same_results(first: Inputs, second: Inputs) -> bool:
    """Return whether two inputs differ at most in which photos were suggested or skipped, which changes no result."""
    return replace(first, suggested=second.suggested, skipped=second.skipped) == second


def _folder_names(classes: list[str]) -> list[str]:
    """Return a folder name for each class that is valid on every file system, and unique even ignoring case."""
    folders = []
    taken: set[str] = set()
    for name in classes:
        safe = re.sub(r'[<>:"/\\|?*]|^[. ]|[. ]$', "_", name).encode()[:_LONGEST_FOLDER_NAME].decode(errors="ignore")
        if _DEVICES.fullmatch(safe):
            safe += "_"
        while safe.casefold() in taken:
            safe += "_"
        folders.append(safe)
        taken.add(safe.casefold())
    return folders
