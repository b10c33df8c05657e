"""Builds sets of good and defective parts in MVTec AD's layout, from public repositories at fixed commits.

    python benchmarks/inspection_sets.py OUT_FOLDER [--clones FOLDER] [--only NAME...]

Most of them are for non-commercial use only, so see their sources before you use them for anything else.
"""

import argparse
import io
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath

from development_sets import Source, cloned, git, shuffled
from PIL import Image

GOOD_TESTED = 40
MOST_GOOD = 210

Files = list[PurePosixPath]
Read = Callable[[PurePosixPath], bytes]
Placed = Iterator[tuple[PurePosixPath, str]]
"""Files of a repository, each with its path in MVTec AD's layout."""


def as_they_are(files: Files, read: Read) -> Placed:
    """Place a set that has the layout already."""
    return ((file, str(file)) for file in files if file.suffix == ".png")


def with_the_test_inside(files: Files, read: Read) -> Placed:
    """Place a set whose folder of good images lies beside its test folder."""
    return ((file, f"train/{file}" if file.parts[0] == "good" else str(file)) for file in files)


def colour_images(files: Files, read: Read) -> Placed:
    """Place the colour images and the masks of a set in MVTec 3D-AD's layout."""
    for file in files:
        if len(file.parts) == 4 and file.parts[0] != "validation":
            stage, kind, content, name = file.parts
            if content == "rgb":
                yield file, f"{stage}/{kind}/{name}"
            elif content == "gt" and kind != "good":
                yield file, f"ground_truth/{kind}/{file.stem}_mask.png"


def by_their_masks(files: Files, read: Read) -> Placed:
    """Place KolektorSDD, in which a good image has an empty mask. Half of the commutators are tested."""
    tested = shuffled({file.parent.name for file in files})[::2]
    for image in (file for file in files if file.suffix == ".jpg"):
        mask = image.with_name(f"{image.stem}_label.bmp")
        name = f"{image.parent.name}_{image.stem}"
        if Image.open(io.BytesIO(read(mask))).getbbox():
            yield image, f"test/crack/{name}.jpg"
            yield mask, f"ground_truth/crack/{name}_mask.bmp"
        else:
            yield image, f"{'test' if image.parent.name in tested else 'train'}/good/{name}.jpg"


def by_their_ratings(files: Files, read: Read) -> Placed:
    """Place the monocrystalline solar cells of ELPV that are rated as surely good or as surely defective."""
    rows = [line.split() for line in read(PurePosixPath("labels.csv")).decode().splitlines()]
    good, bad = (shuffled(row[0] for row in rows if row[1:] == [rating, "mono"]) for rating in ("0.0", "1.0"))
    folders = {
        "test/good": good[:GOOD_TESTED],
        "train/good": good[GOOD_TESTED:][:MOST_GOOD],
        "test/defective": bad[:GOOD_TESTED],
    }
    for folder, names in folders.items():
        for file in map(PurePosixPath, names):
            yield file, f"{folder}/{file.name}"


SETS = {
    "bottle": (Source("doanthai161/Bottle-Anomaly-Detection", "ff4e8f31ed4d", "data/bottle/bottle"), as_they_are),
    "transistor": (Source("eunsoo-suk/Transistor-Anomaly-Detection", "580adc461cd5", "train"), with_the_test_inside),
    "toothbrush": (Source("idinyte/SimpleNet_SDU", "fe0b8eaab10f", "dataset/toothbrush"), as_they_are),
    "tire": (
        Source(
            "yagamieren09/Automated-Defect-Detection-System-using-AI-vision", "ab9674c2882d", "dataset/mvtec_3d/tire"
        ),
        colour_images,
    ),
    "commutators": (
        Source("songpeixuan22/Unet-Defect-Detection-in-kolektorSSD", "50cf572a15d1", "data"),
        by_their_masks,
    ),
    "solar_cells": (Source("zae-bayern/elpv-dataset", "411fd729dad1", "src/elpv_dataset/data"), by_their_ratings),
}


def build(name: str, clones: Path, out: Path) -> None:
    """Write the set of that name into the folder `out`."""
    source, place = SETS[name]
    clone = cloned(source, clones)

    def read(file: PurePosixPath) -> bytes:
        return git(clone, "show", f"{source.commit}:{source.folder}/{file}")

    listed = git(clone, "ls-tree", "-r", "-z", "--name-only", f"{source.commit}:{source.folder}")
    for file, target in place([PurePosixPath(path) for path in listed.decode().split("\0")[:-1]], read):
        (out / target).parent.mkdir(parents=True, exist_ok=True)
        (out / target).write_bytes(read(file))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--clones", type=Path, default=Path("data/clones"))
    parser.add_argument("--only", nargs="+", choices=SETS, default=list(SETS))
    args = parser.parse_args()
    for name in args.only:
        build(name, args.clones, args.out / name)
        counts = (sum(1 for _ in (args.out / name / stage).glob("*/*")) for stage in ("train", "test"))
        print("{}: {} good images to fit on, and {} test images".format(name, *counts), flush=True)


if __name__ == "__main__":
    main()
