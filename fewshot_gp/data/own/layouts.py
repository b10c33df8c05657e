"""A user's labelled images: class folders or a CSV file, either of them split or not. No image is decoded here."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from fewshot_gp._util.text import composed
from fewshot_gp.data.folders import images_in, images_under, subfolders
from fewshot_gp.data.own import label_table
from fewshot_gp.errors import FewShotError, listing

Classes = dict[str, list[Path]]

_STAGES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


class Listing(NamedTuple):
    """Files by stage and class, warnings about what was left out, and any groups. Data that is not split is `train`."""

    stages: dict[str, Classes]
    notes: list[str]
    groups: Mapping[Path, str] = {}

    def merged(self) -> Classes:
        merged: Classes = defaultdict(list)
        for classes in self.stages.values():
            for name, paths in classes.items():
                merged[name] += paths
        return dict(merged)


def read_listing(path: Path) -> Listing:
    if path.is_dir():
        found = _read_folder(path)
    elif not path.exists():
        raise FewShotError(f"There is no folder or file {path}.")
    elif path.suffix.lower() in label_table.SUFFIXES:
        found = _read_table(path)
    else:
        raise FewShotError(f"{path} is neither a folder of class folders nor a CSV file. Unpack it, or save it as CSV.")
    spellings = defaultdict(list)
    for name in found.merged():
        spellings[name.casefold()].append(name)
    if alike := [" and ".join(names) for names in spellings.values() if names[1:]]:
        found.notes.append(f"These names differ by their letter case alone: {listing(alike)}. Is that meant?")
    return found


def _read_table(file: Path) -> Listing:
    rows, stages, groups = label_table.read_label_rows(file), dict[str, Classes](), dict[Path, str]()
    for row in (row for row in rows if row.label):
        if (stage := _STAGES.get(row.split.casefold() or "train")) is None:
            raise FewShotError(f"Line {row.line} of {file} has the split '{row.split}'. Write train, val or test.")
        stages.setdefault(stage, {}).setdefault(row.label, []).append(path := label_table.locate(file.parent, row.path))
        groups |= {path: row.group} if row.group else {}
    found = Listing(stages, [], groups)
    if not stages:
        raise FewShotError(f"{file} has no labelled image under its header.")
    if not any(path.exists() for paths in found.merged().values() for path in paths):
        raise FewShotError(
            f"None of the images that {file} lists is there, such as {rows[0].path}. "
            f"Write each path in full, or from the file's own folder, {file.absolute().parent}."
        )
    if blank := [row.line for row in rows if not row.label]:
        found.notes.append(f"These lines of {file} have no label, and are left out: {listing(blank)}.")
    return found


def _read_folder(root: Path) -> Listing:
    filled = _with_images(root)
    while len(filled) == 1 and not images_in(root) and not images_in(filled[0]):  # Unpacking adds a folder around all.
        root, filled = filled[0], _with_images(filled[0])
    notes: list[str] = []
    named = [folder for folder in filled if folder.name.casefold() in _STAGES]
    # A class may be called train too, and its folder then holds images itself.
    is_split = any(_STAGES[folder.name.casefold()] == "train" and not images_in(folder) for folder in named)
    if not is_split and not (len(named) > 1 and named == filled):
        return Listing({"train": _class_folders(root, notes)}, notes)
    stages = {_STAGES[folder.name.casefold()]: folder for folder in named}
    if len(stages) < len(filled):
        raise FewShotError(
            f"{root} holds {listing([folder.name for folder in filled], 8)}, which could be splits or classes. "
            "If they are splits, give the training folder itself; if classes, rename the one called train."
        )
    for stage in [stage for stage, folder in stages.items() if stage != "train" and not _with_images(folder)]:
        notes.append(f"{stages.pop(stage)} has no class folders, and is left out. The predict command labels it.")
    if not stages:
        raise _no_classes(named[0])
    return Listing({stage: _class_folders(folder, notes) for stage, folder in stages.items()}, notes)


def _with_images(root: Path) -> list[Path]:
    return [folder for folder in subfolders(root) if any(images_under(folder))]


def _no_classes(root: Path) -> FewShotError:
    return FewShotError(
        f"{root} has no folders with images in them. Put each class's images into a folder of its name, "
        "or give a CSV file with the columns path and label."
    )


def _class_folders(root: Path, notes: list[str]) -> Classes:
    """Each folder in `root` is a class, with all the images under it."""
    classes: Classes = {}
    empty, others = list[Path](), list[Path]()
    for folder in subfolders(root):
        if images := list(images_under(folder, others.append)):
            classes.setdefault(composed(folder.name), []).extend(images)
        else:
            empty.append(folder)
    if not classes:
        raise _no_classes(root)
    left_out = {"images in no class folder": images_in(root), "folders without images": empty, "other files": others}
    notes += [f"Left out, as {what}: {listing(paths, 3)}." for what, paths in left_out.items() if paths]
    return classes
