"""Extra training images, such as an image generator's, from one folder a class."""

from pathlib import Path

from fewshot_gp.data.folders import images_in, subfolders
from fewshot_gp.data.splits import Split, plain_name
from fewshot_gp.errors import FewShotError, listing


def paper_count(shots: int) -> int:
    """The paper's synthetic images a class: 8 up to 4 shots, and 2 beyond."""
    return 8 if shots <= 4 else 2


def read_synthetic(root: Path, train: Split, count: int) -> Split:
    """The first `count` images, by name, of each class. Folders are named for the class, or as its real folder is."""
    if not root.is_dir():
        raise FewShotError(f"data.synthetic_path must be a folder of class folders, but there is no folder {root}.")
    folders = {plain_name(folder.name): folder for folder in subfolders(root)}
    for keys in (train.classes, train.folder_names()):
        names = [plain_name(key) for key in keys]
        # Two of ImageNet's classes share a name, and some data sets keep all classes in one folder.
        if len(set(names)) == len(names) and all(name in folders for name in names):
            split = Split.from_lists([sorted(images_in(folders[name]))[:count] for name in names], train.classes)
            split.require_images(count, "data.synthetic_shots asks for", "Lower it, or add synthetic images.")
            return split
    names = [plain_name(name) for name in train.classes]
    absent = [
        name for name, key in zip(train.classes, names, strict=True) if key not in folders or names.count(key) > 1
    ]
    raise FewShotError(
        f"{root} has no folder of their own for the classes {listing(absent)}. "
        "Name every folder for its class, or every folder as the data set does."
    )
