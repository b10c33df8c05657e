"""Finding the copies among a user's labelled images."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from fewshot_gp.data.image_set import STAGES
from fewshot_gp.data.own.layouts import Classes
from fewshot_gp.data.screening import ImageHash, Screen, near_copies
from fewshot_gp.errors import listing

log = logging.getLogger(__name__)

MISLABELLED = "likely mislabelled"
COPY = "copy"
LEAK = "copy of a training image"
CONFLICT = "copy with another label"
NEAR = "near copy"
_OUTCOMES = {
    COPY: "Copies count once",
    LEAK: "Copies of training images are left out of the test and the validation",
    CONFLICT: "Some images are there twice, with two labels (if they have both, set multi_label)",
    NEAR: "Some images look like near copies, which make a test on them too good",
}


class Finding(NamedTuple):
    """An image that the user should look at.

    Attributes:
        kind: What is the matter with it, such as `COPY` or `MISLABELLED`.
        path: The image.
        label: Its label.
        other: The image that it is a copy of, if it is one.
        other_label: For a copy, the label of `other`. For a likely mislabelled image, the class that a model predicts.
        confidence: The model's probability of that class.
    """

    kind: str
    path: Path
    label: str
    other: Path | None
    other_label: str
    confidence: float | None = None


class Screened(NamedTuple):
    """Labelled images without the unreadable ones and the copies.

    Attributes:
        stages: Each stage's files by class. They are sorted by the digests of their pixels, so that no result depends
            on a file's name, place or format.
        hashes: The pixel digest and the thumbnails of each readable file.
        duplicates: The exact copies that were found.
    """

    stages: dict[str, Classes]
    hashes: dict[Path, ImageHash]
    duplicates: list[Finding]


def without_copies(stages: Mapping[str, Classes], screen: Screen) -> Screened:
    """Read every image once, and leave out those that are unreadable or exact copies.

    Args:
        stages: Each stage's files by class.
        screen: Reads the images, and decides what becomes of unreadable ones.
    """
    hashes = screen.readable(path for classes in stages.values() for paths in classes.values() for path in paths)
    kept: dict[str, Classes] = {stage: {} for stage in STAGES if stage in stages}
    duplicates: list[Finding] = []
    originals: dict[str, tuple[str, str, Path]] = {}  # The stage, label and file where each digest was first met.
    for stage, kept_classes in kept.items():
        for label, paths in sorted(stages[stage].items()):
            readable = sorted((path for path in paths if path in hashes), key=lambda x: (hashes[x].digest, str(x)))
            if not readable:
                log.warning(f"No {stage} image of the class {label} is readable, so it is left out.")
            in_class: dict[str, Path] = {}
            for path in readable:
                digest = hashes[path].digest
                if digest in in_class:
                    duplicates.append(Finding(COPY, path, label, in_class[digest], label))
                    continue
                is_new = digest not in originals
                first_stage, first_label, first_path = originals.setdefault(digest, (stage, label, path))
                if not is_new:
                    kind = CONFLICT if first_stage == stage else LEAK
                    duplicates.append(Finding(kind, path, label, first_path, first_label))
                if first_stage == stage:
                    in_class[digest] = path
                    kept_classes.setdefault(label, []).append(path)
    _warn(duplicates)
    return Screened(kept, hashes, duplicates)


def find_near_copies(screened: Screened) -> list[Finding]:
    """Return the images among `screened` that look like a training image, resized or saved again.

    They are only listed, and never left out, since a fixed camera's pictures may all look alike.
    """
    rows = [(path, label) for classes in screened.stages.values() for label, paths in classes.items() for path in paths]
    hashes = [screened.hashes[path] for path, _ in rows]
    training_rows = sum(map(len, screened.stages["train"].values()))
    pairs = near_copies([found.thumbnail for found in hashes], training_rows)
    found = [
        Finding(NEAR, *rows[row], *rows[other]) for row, other in pairs if hashes[row].digest != hashes[other].digest
    ]
    _warn(found)
    return found


def _warn(findings: list[Finding]) -> None:
    for kind, outcome in _OUTCOMES.items():
        pairs = [f"{found.path} = {found.other}" for found in findings if found.kind == kind]
        if pairs:
            log.warning(f"{outcome}: {listing(pairs, 2)}.")
