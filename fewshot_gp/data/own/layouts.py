"""Listing a user's labelled images from class folders or a label file, with or without splits."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from fewshot_gp._util.files import read_json
from fewshot_gp._util.placeholders import why_not_here
from fewshot_gp._util.text import composed, lookalikes, spaced
from fewshot_gp.data.folders import entries, images_in, images_under, subfolders
from fewshot_gp.data.own import label_table
from fewshot_gp.data.own.exports import FIFTYONE_FILES, is_fiftyone
from fewshot_gp.data.own.label_table import LabelRow, NoLabelColumn
from fewshot_gp.data.own.locating import locate_all, locate_each
from fewshot_gp.data.own.masks import find_masks, is_mask_folder
from fewshot_gp.data.own.split_names import is_filler, split_name
from fewshot_gp.data.own.unlabelled import unlabelled_names
from fewshot_gp.errors import FewShotError, listing

Classes = dict[str, list[Path]]

# The label files that Roboflow and Hugging Face put beside the images.
_LABEL_FILES = (label_table.ROBOFLOW, "metadata.csv", "metadata.jsonl")
# The label files that lie beside one folder of all the images, such as data/ or images/.
_OUTER_LABEL_FILES = (*FIFTYONE_FILES, "labels.csv", "labels.xlsx")
# These names of splits may also be ordinary classes: a vehicle, and the opposite of invalid.
_CLASS_OR_SPLIT = ("train", "valid")
_UNLABELLED = "images that nobody has labelled (if it is a class, rename it)"
_MASKS = "segmentation masks, which are not photographs"
ONE_CLASS_ADVICE = "To find defects from good images alone, use --config gp_anomaly.yaml, or AnomalyDetector in Python."
_HOW_TO_CHECK = "Correct a row's label, or put an x into its column checked (add that column if it is not there)."


class Listing(NamedTuple):
    """The labelled image files that were found in a folder or a label file.

    Attributes:
        stages: The files by stage (`train`, `val`, `test`), and then by class. Data that is not split is all `train`.
        notes: Warnings about what was left out or changed.
        groups: The group of each file that has one, such as its patient.
    """

    stages: dict[str, Classes]
    notes: list[str]
    groups: Mapping[Path, str] = {}

    def merged(self) -> Classes:
        """Return the files of each class, from all stages together."""
        merged: Classes = defaultdict(list)
        for classes in self.stages.values():
            for name, paths in classes.items():
                merged[name] += paths
        return dict(merged)


def read_listing(path: Path, classes: Collection[str] = ()) -> Listing:
    """List the images in class folders or a label file.

    Args:
        path: The folder or the file.
        classes: The class names that are known already, such as a model's. A label that a spreadsheet has made of one
            of them is changed back.
    """
    if path.is_dir():
        return tidied(without_masks(_read_folder(path, classes)))
    if reason := why_not_here(path):
        raise FewShotError(f"{path} cannot be read: {reason}.")
    if not path.exists():
        raise FewShotError(f"There is no folder or file {path}.")
    if path.suffix.lower() not in label_table.SUFFIXES:
        raise FewShotError(
            f"{path} is neither a folder of class folders nor a CSV file. Unpack it, or save it as CSV or .xlsx."
        )
    return tidied(without_masks(_read_table(path, classes)))


def without_masks(found: Listing) -> Listing:
    """Return the listing `found` without the segmentation masks among its images, and with a note on them."""
    masks = find_masks(paths for classes in found.stages.values() for paths in classes.values())
    if not masks:
        return found
    stages: dict[str, Classes] = {}
    for stage, classes in found.stages.items():
        for name, paths in classes.items():
            if photographs := [path for path in paths if path not in masks]:
                stages.setdefault(stage, {})[name] = photographs
    return found._replace(stages=stages, notes=found.notes + _notes_on(dict.fromkeys(sorted(masks), _MASKS)))


def tidied(found: Listing) -> Listing:
    """Return a listing in which classes whose names differ only in their spaces are joined.

    Args:
        found: The listing. Its notes gain a warning about the joined classes, and about others that look alike.
    """
    spellings = defaultdict(list)
    for name in found.merged():
        spellings[spaced(name)].append(name)
    stages: dict[str, Classes] = {}
    for stage, classes in found.stages.items():
        for name, paths in classes.items():
            joined_name = spaced(name) if len(spellings[spaced(name)]) > 1 else name
            stages.setdefault(stage, {}).setdefault(joined_name, []).extend(paths)
    joined = [" and ".join(map(repr, names)) for names in spellings.values() if len(names) > 1]
    if joined:
        found.notes.append(f"These names differ by their spaces alone, and count as one class: {listing(joined)}.")
    found.notes.extend(lookalikes(stages.get("train", {})))
    return found._replace(stages=stages)


def _read_table(file: Path, classes: Collection[str]) -> Listing:
    """List the labelled images that a label file names. `classes` are the class names that are known already."""
    found = Listing({}, [])
    groups: dict[Path, str] = {}
    rows = _labelled(label_table.read_rows_to_learn(file, classes, found.notes), file, found.notes)
    first: dict[Path, LabelRow] = {}
    for row, (stage, path) in zip(rows, locate_rows(rows, file), strict=True):
        other = first.setdefault(path, row)
        if spaced(other.label) != spaced(row.label):
            raise label_table.several_labels(
                f"{file}, on the lines {other.line} and {row.line},", [other.label, row.label]
            )
        found.stages.setdefault(stage or "train", {}).setdefault(row.label, []).append(path)
        if row.group:
            groups[path] = row.group
    return found._replace(groups=groups)


def locate_rows(rows: Sequence[LabelRow], file: Path) -> list[tuple[str, Path]]:
    """Return the stage, which may be empty, and the image of each of the `rows` of a label `file`."""
    stages = [_stage_of(row, file) for row in rows]
    paths = locate_each(Path(), [row.full_path for row in rows])
    if not any(row.full_path and path.is_file() for row, path in zip(rows, paths, strict=True)):
        paths = locate_all(file, [row.path for row in rows], stages)
    elif added := [n for n, row in enumerate(rows) if not row.full_path]:
        for n, path in zip(added, locate_all(file, [rows[n].path for n in added], [""] * len(added)), strict=True):
            paths[n] = path
    return list(zip(stages, paths, strict=True))


def label_files_by_stage(root: Path) -> dict[Path, str]:
    """Return the label files of an export's folder `root`, each with its split's stage or else an empty text."""
    if not root.is_dir():
        return {}
    root = _unwrapped(root, [])
    own = _label_files(root) or [
        file for name in _OUTER_LABEL_FILES if images_in(root) and (file := root / name).is_file()
    ]
    if own:
        return {own[0]: ""}
    return {
        files[0]: stage for folder, stage in _splits(root).items() if (files := _label_files(_inside_wrappers(folder)))
    }


def _labelled(rows: list[LabelRow], file: Path, notes: list[str]) -> list[LabelRow]:
    """Return the rows that a person has labelled or checked, and append notes on the others."""
    kept = [row for row in rows if row.label and not row.is_guess]
    guesses = sum(bool(row.label) and row.is_guess for row in rows)
    if guesses and not kept:
        raise FewShotError(f"{file} holds only a model's own guesses, which are no labels. {_HOW_TO_CHECK}")
    if not kept:
        raise FewShotError(f"{file} has no labelled image under its header.")
    if blank := [row.line for row in rows if not row.label]:
        notes.append(f"These lines of {file} have no label, and are left out: {listing(blank)}.")
    if guesses:
        notes.append(
            f"{guesses:,} rows of {file} still hold the model's own guess, and are left out; "
            f"{len(kept):,} were checked or corrected. {_HOW_TO_CHECK}"
        )
    if all(row.is_correction for row in kept):
        notes.append("Every row is one that a model got wrong, so figures from them are no guide to other images.")
    return kept


def _stage_of(row: LabelRow, file: Path) -> str:
    """Return a row's stage, from its split or its path's first folder, or an empty text if neither gives one."""
    if not row.split:
        folder = split_name(Path(row.path).parts[0]) if file.name in _LABEL_FILES and "/" in row.path else None
        return folder.stage if folder and not folder.rest else ""
    if (name := split_name(row.split)) is None:
        raise FewShotError(f"Line {row.line} of {file} has the split '{row.split}'. Write train, val or test.")
    return name.stage


def _read_folder(root: Path, classes: Collection[str]) -> Listing:
    """List the labelled images in a folder, which may hold a label file, class folders, or a folder for each split."""
    notes: list[str] = []
    root = _unwrapped(root, notes)
    splits = _splits(root)
    others = _with_images(root)
    if not any(map(_is_labelled, splits)):
        table = _label_file(root, classes)
        if table is not None:
            return table._replace(notes=notes + table.notes)
    others = [folder for folder in others if folder not in splits]
    trains = [folder for folder, stage in splits.items() if stage == "train"]
    is_lone = len(splits) == 1 and bool(trains) and bool(others) and not _are_alike(trains[0], others)
    has_repeated_stage = len(set(splits.values())) < len(splits)
    if has_repeated_stage or (trains and others and (is_lone or not _is_labelled(trains[0]))):
        raise FewShotError(
            f"{root} holds {listing([x.name for x in _with_images(root)], 8)}, which could be splits or classes. "
            "If they are splits, give the training folder itself; if classes, rename those named like splits."
        )
    groups: dict[Path, str] = {}
    found = Listing({}, notes, groups)
    if not trains and (others or not splits):
        found.stages["train"] = _class_folders(root, notes, classes, but=splits)
    else:
        notes += _notes_on(_set_aside(root))
        if beside := [*others, *images_in(root)]:
            notes.append(f"Left out, as they lie beside the splits: {listing(beside, 3)}.")
    for folder, stage in splits.items():
        inner = _inside_wrappers(folder)
        if inner != folder:
            notes += _notes_on(_set_aside(folder))
        if stage != "train" and not _is_labelled(folder):
            if len(others) == 1 and not trains:
                raise FewShotError(f"{folder} is named like a split. If it is a class, rename it, or use a CSV file.")
            notes.append(
                f"{folder} is named like a split but has no class folders, and is left out. predict labels it."
            )
        elif (table := _label_file(inner, classes)) is not None:
            found.stages[stage] = table.merged()
            notes += table.notes
            groups |= table.groups
        else:
            found.stages[stage] = _class_folders(inner, notes, classes)
    if not found.stages:
        raise _no_classes(next(iter(splits)))
    return found


def _unwrapped(root: Path, notes: list[str]) -> Path:
    """Return the folder that holds the data, inside any that unpacking an archive has put around it.

    A note is appended on whatever images lie beside it, such as those of the documentation.
    """
    while not _label_files(root):
        filled = _with_images(root)
        inner = [folder for folder in filled if _holds_splits(folder)]
        if len(filled) == 1 and _is_labelled(filled[0]):
            inner = filled
        elif _splits(root):
            inner = []
        if len(inner) > 1:
            raise FewShotError(
                f"{listing(inner)} each hold splits. Give one of them, or make the splits the top level."
            )
        if not inner:
            break
        notes += _notes_on(_set_aside(root))
        if beside := [*(folder for folder in filled if folder != inner[0]), *images_in(root)]:
            notes.append(f"Left out, as they lie beside {inner[0]}: {listing(beside, 3)}.")
        root = inner[0]
    return root


def _holds_splits(folder: Path) -> bool:
    """Return whether a folder holds labelled splits, including one for training, directly or in its only subfolder."""
    if splits := _splits(folder):
        return "train" in splits.values() and all(map(_is_labelled, splits))
    inner = _with_images(folder)
    return len(inner) == 1 and _holds_splits(inner[0])


def _splits(root: Path) -> dict[Path, str]:
    """Return the folders in `root` that are splits, each with its stage.

    A name with further words, such as `seg_train`, counts only if a folder of another stage has the same words or
    similar classes.
    """
    named = {folder: name for folder in _with_images(root) if (name := split_name(folder.name))}

    def has_partner(folder: Path) -> bool:
        partners = [other for other, name in named.items() if name.stage != named[folder].stage]
        return any(named[other].rest == named[folder].rest for other in partners) or _are_alike(folder, partners)

    found = {folder: name.stage for folder, name in named.items() if not name.rest or has_partner(folder)}
    if len(found) == 1:
        (lone,) = found
        if lone.name.casefold() in _CLASS_OR_SPLIT and not _is_labelled(lone):
            return found if len(_with_images(root)) == 1 else {}
    return found


def _are_alike(folder: Path, others: list[Path]) -> bool:
    """Return whether `folder` shares the names of at least two class folders with any of the `others`."""
    names = [{x.name for x in subfolders(_inside_wrappers(own))} for own in (folder, *others)]
    return any(len(names[0] & other) > 1 for other in names[1:])


def _inside_wrappers(split: Path) -> Path:
    """Return the folder that holds a split's data, which may be nested, as in `train/train/` or `train/images/`."""
    while len(inner := _with_images(split)) == 1 and (split_name(inner[0].name) or is_filler(inner[0].name)):
        if _label_files(split) or not _is_labelled(inner[0]):
            break
        split = inner[0]
    return split


def _is_labelled(folder: Path) -> bool:
    """Return whether a folder has a label file or class folders.

    If images also lie directly in it, it needs at least two subfolders, which hold most of its images. Otherwise it is
    taken for a single class that has a few of its images in subfolders.
    """
    if _label_files(folder):
        return True
    inner = _with_images(folder)
    loose = len(images_in(folder))
    if not inner:
        return False
    return not loose or (len(inner) > 1 and loose < sum(1 for _ in images_under(folder)) / 2)


def _label_files(folder: Path) -> list[Path]:
    """Return the label files that an export has put into this folder."""
    files = [folder / name for name in _LABEL_FILES if (folder / name).is_file()]
    outer = [folder / name for name in _OUTER_LABEL_FILES if (folder / name).is_file()]
    if outer and len(inner := _with_images(folder)) == 1 and is_filler(inner[0].name):
        if not _is_labelled(inner[0]):
            return files + outer
        # Its folders may be classes, and a file of such a name may be anything.
        files += [file for file in outer if file.name in FIFTYONE_FILES and is_fiftyone(read_json(file))]
    return files


def _label_file(folder: Path, classes: Collection[str]) -> Listing | None:
    """Return the listing of a folder's label file, or None if it has no useful one.

    A file is passed over if it has only captions, or only repeats the class folders, whose names say more than its
    class numbers.
    """
    for file in _label_files(folder):
        try:
            found = _read_table(file, classes)
        except NoLabelColumn:
            if file.name in _LABEL_FILES and _with_images(folder):
                continue
            raise
        places = {(name, path.parent) for name, paths in found.merged().items() for path in paths}
        if file.name in _OUTER_LABEL_FILES:
            return found
        if not len(places) == len({name for name, _ in places}) == len({place for _, place in places}):
            return found
    return None


def _with_images(root: Path) -> list[Path]:
    """Return the folders in `root` that hold images, and could be classes or splits."""
    aside = _set_aside(root)
    return [folder for folder in subfolders(root) if folder not in aside and any(images_under(folder))]


def _set_aside(root: Path, classes: Collection[str] = ()) -> dict[Path, str]:
    """Return the folders in `root` that are left out because they hold unlabelled images or masks, with the reason.

    A folder that is named after one of the known `classes` is never left out.
    """
    folders = [folder for folder in subfolders(root) if composed(folder.name) not in classes]
    unlabelled = {folder.name for folder in folders if unlabelled_names([folder.name])}
    if unlabelled:  # `unlabelled/` is an ordinary class if a folder such as `labelled/` directly holds images too.
        neighbours = [folder.name for folder in folders if images_in(folder)]
        unlabelled &= unlabelled_names([*unlabelled, *neighbours, *classes])
    aside = {}
    for folder in folders:
        if folder.name in unlabelled and any(images_under(folder)):
            aside[folder] = _UNLABELLED
        elif is_mask_folder(folder):
            aside[folder] = _MASKS
    return aside


def _notes_on(left_out: Mapping[Path, str]) -> list[str]:
    """Return one warning for each reason in `left_out`, which maps paths to the reason why they are left out."""
    paths_by_reason = defaultdict(list)
    for path, reason in left_out.items():
        paths_by_reason[reason].append(path)
    return [f"Left out, as {reason}: {listing(paths, 3)}." for reason, paths in paths_by_reason.items()]


def _no_classes(root: Path) -> FewShotError:
    """Return the error for a folder in which no class folders were found."""
    if notes := _notes_on(_set_aside(root)):
        return FewShotError(f"{root} has no class folders. {' '.join(notes)}")
    suffixes = (".csv", ".xlsx", ".jsonl")
    tables = [x for folder in (root, root.parent) for x in entries(folder) if x.suffix.lower() in suffixes]
    return FewShotError(
        f"{root} has no folders with images in them. Put each class's images into a folder of its name, "
        f"or give a CSV file with the columns path and label{f', such as {tables[0]}' if tables else ''}."
        + (f" {ONE_CLASS_ADVICE}" if images_in(root) else "")
    )


def _class_folders(root: Path, notes: list[str], known: Collection[str], but: Collection[Path] = ()) -> Classes:
    """Return the images under each class folder in `root`, except the folders `but`. `known` are a model's classes."""
    aside = _set_aside(root, known)
    notes += _notes_on(aside)
    classes: Classes = {}
    empty: list[Path] = []
    others: list[Path] = []
    for folder in subfolders(root):
        if folder in but or folder in aside:
            continue
        if images := list(images_under(folder, others.append)):
            classes.setdefault(composed(folder.name), []).extend(images)
        else:
            empty.append(folder)
    if not classes:
        raise _no_classes(root)
    left_out = {"images in no class folder": images_in(root), "folders without images": empty, "other files": others}
    notes += [f"Left out, as {what}: {listing(paths, 3)}." for what, paths in left_out.items() if paths]
    return classes
