"""Builds two sets with several labels an image, from public repositories at fixed commits.

    python benchmarks/multi_label_sets.py OUT_FOLDER [--clones FOLDER]

Each gets a folder with its images and a `labels.csv`. They are PASCAL VOC2012 (Everingham et al.) and the apple leaves
of Plant Pathology 2021 (Thapa et al.), and are for non-commercial research.
"""

import argparse
import csv
import io
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from xml.etree import ElementTree

from development_sets import Source, cloned, git, shuffled

IMAGES = 600
VOC = Source("aivyh123/voc2012", "fb24e532d6bc", "my_VOC2012")
APPLES = Source("dvdsaz/DataScience", "f09160fc819c", "train_images")
# VOC spells these as one word, which CLIP reads less well.
VOC_NAMES = {"diningtable": "dining table", "pottedplant": "potted plant", "tvmonitor": "tv monitor"}


def voc(clone: Path) -> Iterator[tuple[str, list[str]]]:
    """Yield the path in the repository and the labels of each chosen image of VOC2012."""
    listed = git(clone, "ls-tree", "--name-only", VOC.commit, f"{VOC.folder}/Annotations/").decode().split()
    for file in shuffled(listed)[:IMAGES]:
        annotation = ElementTree.fromstring(git(clone, "show", f"{VOC.commit}:{file}"))
        names = {thing.findtext("name") for thing in annotation.findall("object")}
        yield f"{VOC.folder}/images/{PurePosixPath(file).stem}.jpg", sorted(VOC_NAMES.get(x, x) for x in names)


def apples(clone: Path) -> Iterator[tuple[str, list[str]]]:
    """Yield the path in the repository and the labels of each chosen apple leaf."""
    rows = csv.DictReader(io.StringIO(git(clone, "show", f"{APPLES.commit}:train.csv").decode()))
    labels = {row["image"]: row["labels"].split() for row in rows}
    for name in shuffled(labels)[:IMAGES]:
        yield f"{APPLES.folder}/{name}", labels[name]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--clones", type=Path, default=Path("data/clones"))
    args = parser.parse_args()
    for name, source, read in (("voc", VOC, voc), ("apples", APPLES, apples)):
        clone = cloned(source, args.clones)
        (args.out / name).mkdir(parents=True, exist_ok=True)
        with (args.out / name / "labels.csv").open("w", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(["path", "labels"])
            for path, labels in read(clone):
                image = args.out / name / PurePosixPath(path).name
                image.write_bytes(git(clone, "show", f"{source.commit}:{path}"))
                writer.writerow([image.name, " | ".join(labels)])


if __name__ == "__main__":
    main()
