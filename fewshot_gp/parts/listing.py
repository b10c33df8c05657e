"""The list of images that a command works through. It is kept on disk, so that memory stays flat."""

import hashlib
import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from fewshot_gp.data.folders import images_under
from fewshot_gp.errors import FewShotError, listing
from fewshot_gp.images.reading import is_image


def is_list(path: Path) -> bool:
    """Return whether `path` is a .txt file of images' paths, and not a label file, which starts with a header."""
    if path.suffix.lower() != ".txt" or not path.is_file():
        return False
    first = next(_listed_in(path), None)
    return first is None or is_image(Path(first)) or Path(first).exists()


def named_paths(paths: Sequence[Path]) -> Iterator[str]:
    """Yield each image that `paths` name. Each is an image, a folder, or a .txt file with one image's path a line.

    A relative path in a list starts from the list's folder, unless only the working folder has the list's first image.
    """
    for path in paths:
        if path.is_dir():
            yield from map(str, images_under(path))
        elif is_list(path):
            yield from _listed_in(path)
        else:
            yield str(path)


def _listed_in(file: Path) -> Iterator[str]:
    with file.open(encoding="utf-8-sig", errors="surrogateescape") as stream:
        start = None
        for line in filter(None, (line.strip().strip('"') for line in stream)):
            if "\0" in line:
                raise FewShotError(f"{file} has an unsupported text encoding. Save it as UTF-8, with one path a line.")
            if start is None:
                is_here = file.parent == Path() or (Path(line).exists() and not (file.parent / line).exists())
                start = "" if is_here else str(file.parent)
            yield os.path.join(start, line)  # noqa: PTH118  (a Path takes ten times as long)


class ImageList(NamedTuple):
    """A copy of the list, which cannot change while it is worked through.

    Attributes:
        file: The copy, with one path a line.
        images: The number of paths.
        digest: Their SHA-256, in hexadecimal.
    """

    file: Path
    images: int
    digest: str

    @classmethod
    def of(cls, paths: Sequence[Path], file: Path) -> "ImageList":
        """List the images that `paths` name into a new `file`."""
        if absent := [path for path in paths if not path.exists()]:
            raise FewShotError(f"There is no file or folder {listing(absent)}.")
        digest = hashlib.sha256()
        count = 0
        with file.open("wb") as stream:
            for path in named_paths(paths):
                line = os.fsencode(path).replace(b"\n", b"\0") + b"\n"  # A name may have a line break, but no zero.
                stream.write(line)
                digest.update(line)
                count += 1
        if not count:
            raise FewShotError(f"There are no images in {listing(paths)}.")
        return cls(file, count, digest.hexdigest())

    def paths(self, rows: range) -> Iterator[Path]:
        """Yield the images at the positions `rows`."""
        with self.file.open("rb") as stream:
            for line in itertools.islice(stream, rows.start, rows.stop):
                yield Path(os.fsdecode(line[:-1].replace(b"\0", b"\n")))
