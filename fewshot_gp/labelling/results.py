"""What labelling ends with. Nothing that exists is written over, and no original is touched."""

import csv
import re
import shutil
from pathlib import Path

from fewshot_gp._util.files import atomic, free_name
from fewshot_gp._util.text import to_cell
from fewshot_gp.api.pile import Pile
from fewshot_gp.api.pile_images import PileOfImages

_DEVICES = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?", re.IGNORECASE)  # Windows has no such folders.


def save_model(images: PileOfImages, pile: Pile, out: Path, root: Path) -> Path:
    images.classifier(pile.classes, pile.labels).save(folder := free_name(out / "model"))
    return folder


def save_predictions(images: PileOfImages, pile: Pile, out: Path, root: Path) -> Path:
    """As a label file, in which only a person's labels count as checked."""
    labels, probabilities, calibrated = pile.labels, pile.predict_proba(), str(pile.calibrated).lower()
    file = free_name(out / "predictions.csv")
    with (
        atomic(file) as scratch,
        scratch.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as stream,
    ):
        writer = csv.writer(stream)
        writer.writerow(
            ["path", "label", "confidence", "checked", "guess", "calibrated", "transductive", "error", "full_path"]
        )
        for row, (path, p) in enumerate(zip(images.paths, probabilities, strict=True)):
            name = pile.classes[p.argmax()]
            cells = ["", "x", name, "", ""] if row in labels else [f"{p.max():.6f}", "", name, calibrated, "true"]
            writer.writerow(map(to_cell, [str(path), name, *cells, "", str(path.absolute())]))
        for path, reason in images.unreadable.items():
            writer.writerow(map(to_cell, [str(path), *[""] * 6, reason, str(path.absolute())]))
    return file


def save_copies(images: PileOfImages, pile: Pile, out: Path, root: Path) -> Path:
    """Each image under its class's folder, and there in the folders that it has under `root`."""
    folders, taken = [], set[str]()
    for name in pile.classes:
        safe = re.sub(r'[<>:"/\\|?*]|^[. ]|[. ]$', "_", name).encode()[:200].decode(errors="ignore")
        safe += "_" * bool(_DEVICES.fullmatch(safe))
        while safe.casefold() in taken:
            safe += "_"
        folders.append(safe)
        taken.add(safe.casefold())
    with atomic(target := free_name(out / "sorted")) as scratch:
        for path, label in zip(images.paths, pile.predict_proba().argmax(1), strict=True):
            (copy := scratch / folders[label] / path.relative_to(root)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(path, copy)
    return target


RESULTS = {"model": save_model, "predictions": save_predictions, "copies": save_copies}
