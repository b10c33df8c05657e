"""Finding the files that a label file names."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from urllib.parse import parse_qs, unquote, urlsplit

from fewshot_gp._util.text import composed
from fewshot_gp.data.folders import entries, subfolders
from fewshot_gp.data.own.split_names import split_name
from fewshot_gp.encoders.images import SUFFIXES
from fewshot_gp.errors import FewShotError, listing

log = logging.getLogger(__name__)

DEPTH = 3
_ADDRESS = re.compile(r"\w\w+://|/data/(upload|local-files)/")  # The last two are Label Studio's.


class NoImageFound(FewShotError):
    """None of the images that a label file names exists."""


def locate(folder: Path, written: str) -> Path:
    """The file that a cell names, also if it was typed on Windows, or its accents are stored in another form."""
    if (path := folder / Path(written).expanduser()).exists():
        return path
    found = folder
    for part in Path(written.replace("\\", "/")).parts:
        if found.is_dir() and not part.isascii() and not (found / part).exists():
            part = next((other.name for other in found.iterdir() if composed(other.name) == composed(part)), part)
        found /= part
    return found


def locate_all(file: Path, names: Sequence[str], stages: Sequence[str]) -> list[Path]:
    """From the `file`'s folder; else under that by name, among each row's split; else from the working folder.

    One way holds for all rows, so a missing image is never taken for another of its name.
    """
    beside = [locate(file.parent, name) for name in names]
    if any(path.is_file() for path in beside):
        return beside
    if any(found := _search(file, names, stages)):
        return [path or missing for path, missing in zip(found, beside, strict=True)]
    here = [locate(Path(), name) for name in names]
    if any(path.is_file() for path in here):
        log.info(f"The paths in {file} are taken from the working folder, since none is there from its own.")
        return here
    raise NoImageFound(
        f"None of the images that {file} lists is there, such as {names[0]}. Write each path in full, or put the "
        f"images into the file's own folder, {file.absolute().parent}, at most {DEPTH} folders deep."
    )


def _search(file: Path, names: Sequence[str], stages: Sequence[str]) -> list[Path | None]:
    index = defaultdict(list)
    for path in _images(file.parent, DEPTH):
        for key in {composed(path.name), composed(path.stem), _as_uploaded(path.name)}:
            index[key].append(path)
    candidates = [_candidates(name, index) for name in names]
    folders = {path.parent for paths in candidates for path in paths}
    split = {folder: _stage(folder.relative_to(file.parent).parts) for folder in folders}
    wanted = [stage or _stage([file.stem]) or "train" for stage in stages]
    present = set(split.values())  # Contests number their training and their test images alike.
    candidates = [
        [path for path in paths if not present & {stage, None} or split[path.parent] in (stage, None)]
        for paths, stage in zip(candidates, wanted, strict=True)
    ]
    counts, found = Counter(folder for paths in candidates for folder in {x.parent for x in paths}), []
    for name, paths in zip(names, candidates, strict=True):
        ranks = {path: (counts[path.parent], split[path.parent] is not None) for path in paths}
        if len(best := [path for path in paths if ranks[path] == max(ranks.values())]) > 1:
            raise FewShotError(f"In {file}, {name} could be any of {listing(best, 3)}. Write its whole path.")
        found.append(best[0] if best else None)
    return found


def _candidates(name: str, index: dict[str, list[Path]]) -> list[Path]:
    """Those that end in all of a path's folders, or in the most of an address's."""
    if is_address := bool(_ADDRESS.match(name)):
        address = urlsplit(name)
        name = parse_qs(address.query).get("d", [unquote(address.path)])[0]
    *folders, last = PurePosixPath(composed(name).replace("\\", "/")).parts or [""]
    paths = index.get(last) or (is_address and index.get(_as_uploaded(re.sub(r"^[0-9a-f]{8}-", "", last)))) or []
    for start in range(len(folders) + 1 if is_address else 1):
        own = tuple(folders[start:])
        if found := [x for x in paths if not own or tuple(map(composed, x.parent.parts[-len(own) :])) == own]:
            return found
    return []


def _as_uploaded(name: str) -> str:
    """As Label Studio stores a file's name."""
    return re.sub(r"[^-\w.]", "", composed(name).replace(" ", "_"))


def _stage(names: Sequence[str]) -> str | None:
    return next((found.stage for name in names if (found := split_name(name))), None)


def _images(folder: Path, depth: int) -> Iterator[Path]:
    yield from (path for path in entries(folder) if path.suffix.lower() in SUFFIXES)
    for inner in subfolders(folder) if depth else ():
        yield from _images(inner, depth - 1)
