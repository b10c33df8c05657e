"""The benchmarks for meta-learning, whose training, validation and test classes are disjoint."""

import csv
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import combinations
from pathlib import Path

from fewshot_gp.data.splits import STAGES, Split, images_in, require_files, subfolders, warn_if_partial
from fewshot_gp.download import Source, ensure_present
from fewshot_gp.errors import FewShotError, listing
from fewshot_gp.files import read_text
from fewshot_gp.images import ImageFormat

Groups = dict[str, dict[str, list[Path]]]
"""Stage, then class name, then image files."""

_OMNIGLOT_VALIDATION = ("Sanskrit", "Syriac_(Estrangelo)", "Tagalog", "Tifinagh")


def _read_cub(folder: Path) -> Groups:
    groups: Groups = {stage: {} for stage in STAGES}
    for species in subfolders(folder / "images"):
        if not (match := re.match(r"(\d+)\.", species.name)):
            raise FewShotError(
                f"{species} is not named like CUB's class folders (001.Name). Move it out, or rename it."
            )
        # By the number in the name, not by position: a partial copy then keeps each class in its own split.
        stage = ("train", "val", "train", "test")[(int(match[1]) - 1) % 4]
        groups[stage][species.name] = images_in(species)
    return groups


def _read_mini_imagenet(folder: Path) -> Groups:
    groups: Groups = {stage: defaultdict(list) for stage in STAGES}
    for stage in STAGES:
        table = folder / f"{stage}.csv"
        rows = csv.reader(read_text(table).splitlines())
        lines = [(n, [cell.strip() for cell in row]) for n, row in enumerate(rows, 1) if "".join(row).strip()]
        if not lines or [cell.lower() for cell in lines[0][1]] != ["filename", "label"]:
            raise FewShotError(f"{table} must start with the header filename,label and be separated by commas.")
        for number, row in lines[1:]:
            if len(row) != 2 or not all(row):
                raise FewShotError(f"Line {number} of {table} must hold a file name and a label.")
            groups[stage][row[1]].append(folder / "images" / row[0])
    return groups


def _read_omniglot(folder: Path) -> Groups:
    groups: Groups = {stage: {} for stage in STAGES}
    for part, usual_stage in (("images_background", "train"), ("images_evaluation", "test")):
        for alphabet in subfolders(folder / part):
            stage = "val" if alphabet.name in _OMNIGLOT_VALIDATION else usual_stage
            for character in subfolders(alphabet):
                groups[stage][f"{alphabet.name}/{character.name}"] = images_in(character)
    return groups


@dataclass(frozen=True)
class EpisodicSet:
    """One benchmark.

    Attributes:
        title: Its name in messages.
        folders: Its usual folder under the data root, then other names for it.
        read: From that folder to its images.
        sources: What the folder must hold. Their targets are relative to it.
        size: The published (classes, images).
        image_format: The protocol's input size and colours.
        mirror: Whether a mirrored image keeps its class.
    """

    title: str
    folders: tuple[str, ...]
    read: Callable[[Path], Groups]
    sources: tuple[Source, ...]
    size: tuple[int, int]
    image_format: ImageFormat
    mirror: bool = True

    def load(self, root: Path, download: bool) -> dict[str, Split]:
        name = next((name for name in self.folders if (root / name).is_dir()), self.folders[0])
        sources = [replace(source, target=f"{name}/{source.target}") for source in self.sources]
        ensure_present(self.title, sources, root, download)
        splits = {stage: Split.from_groups(groups) for stage, groups in self.read(root / name).items()}
        for first, second in combinations(STAGES, 2):
            if shared := sorted(set(splits[first].classes) & set(splits[second].classes)):
                raise FewShotError(
                    f"The {first} and {second} splits of {root / name} share the classes {listing(shared)}. "
                    "Split the data by class, not by image."
                )
        for split in splits.values():
            require_files(split.paths)
        found = sum(len(split.classes) for split in splits.values()), sum(len(split) for split in splits.values())
        warn_if_partial(self.title, found, self.size)
        return splits


_OMNIGLOT = "https://raw.githubusercontent.com/brendenlake/omniglot/master/python"
_MINI_IMAGENET = "https://raw.githubusercontent.com/twitter/meta-learning-lstm/master/data/miniImagenet"

EPISODIC_SETS = {
    "cub": EpisodicSet(
        title="CUB-200-2011",
        folders=("CUB_200_2011",),
        read=_read_cub,
        sources=(
            Source(
                "images",
                "https://data.caltech.edu/records/65de6-vp158/files/CUB_200_2011.tgz",
                "97eceeb196236b17998738112f37df78",
                archive="gztar",
                member="CUB_200_2011/images",
            ),
        ),
        size=(200, 11_788),
        image_format=ImageFormat(84),
    ),
    "mini_imagenet": EpisodicSet(
        title="mini-ImageNet",
        folders=("mini-imagenet",),
        read=_read_mini_imagenet,
        sources=(
            Source("images", hint="the 60,000 ImageNet images that the CSV files name, in one flat folder"),
            *(Source(f"{stage}.csv", f"{_MINI_IMAGENET}/{stage}.csv") for stage in STAGES),
        ),
        size=(100, 60_000),
        image_format=ImageFormat(84),
    ),
    "omniglot": EpisodicSet(
        title="Omniglot",
        folders=("omniglot", "omniglot-py"),
        read=_read_omniglot,
        sources=tuple(
            Source(part, f"{_OMNIGLOT}/{part}.zip", md5, archive="zip", member=part)
            for part, md5 in (
                ("images_background", "68d2efa1b9178cc56df9314c21c6e718"),
                ("images_evaluation", "6b91aef0f799c5bb55b94e3f2daec811"),
            )
        ),
        size=(1_623, 32_460),
        image_format=ImageFormat(28, margin=1.0, ink=True),
        mirror=False,
    ),
}
