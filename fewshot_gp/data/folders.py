"""Finding the images in folders as people keep them."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

from fewshot_gp._util.text import composed
from fewshot_gp.encoders.images import is_image

# With every name that starts with a dot.
_LITTER = {"__macosx", "__pycache__", "thumbs.db", "ehthumbs.db", "desktop.ini", "icon\r", "@eadir", "$recycle.bin"}


def entries(folder: Path) -> Iterator[Path]:
    """What a folder holds, without litter, in an order that no file system decides."""
    names = (name for name in os.listdir(folder) if not name.startswith(".") and name.casefold() not in _LITTER)  # noqa: PTH208
    return (folder / name for name in sorted(names, key=composed))  # Lazily: a path is far larger than a name.


def subfolders(folder: Path) -> list[Path]:
    return [path for path in entries(folder) if path.is_dir() and not _leads_back(path)]


def images_in(folder: Path) -> list[Path]:
    return [path for path in entries(folder) if is_image(path) and not path.is_dir()]


def images_under(folder: Path, ignored: Callable[[Path], object] = lambda path: None) -> Iterator[Path]:
    """The images at any depth, through links. `ignored` is called with each file that is no image."""
    for path in entries(folder):
        if path.is_dir():
            if not _leads_back(path):
                yield from images_under(path, ignored)
        elif is_image(path):
            yield path
        else:
            ignored(path)


def _leads_back(folder: Path) -> bool:
    """Whether it is a link to a folder that it was reached through, or to one above that."""
    if not folder.is_symlink():
        return False
    target = folder.resolve()
    return any(parent.resolve().is_relative_to(target) for parent in folder.parents)
