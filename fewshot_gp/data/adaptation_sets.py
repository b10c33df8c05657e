"""The data sets for k-shot adaptation, where training and test images share their classes."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from fewshot_gp.data.digits import export_digits
from fewshot_gp.data.download import Source, ensure_present, google_drive
from fewshot_gp.data.splits import Split, warn_if_partial
from fewshot_gp.errors import FewShotError, listing
from fewshot_gp.files import read_json


def read_coop_split(file: Path, images: Path) -> dict[str, Split]:
    """CoOp's split file: `train`, `val` and `test` lists of `[path under images, label, class name]`."""
    content = read_json(file)
    stages = ("train", "val", "test")
    if not isinstance(content, dict) or not all(isinstance(content.get(stage), list) for stage in stages):
        raise FewShotError(f"{file} must hold the lists train, val and test.")
    names: dict[int, str] = {}
    for stage in stages:
        for row in content[stage]:
            if not isinstance(row, list) or [type(cell) for cell in row] != [str, int, str]:
                raise FewShotError(f"{file} has the row {row} in {stage}. A row is [path, label, class name].")
            if names.setdefault(row[1], row[2]) != row[2]:
                raise FewShotError(f"{file} calls label {row[1]} both '{names[row[1]]}' and '{row[2]}'.")
    # The label is the key, since two classes may share a name. A partial copy may skip labels.
    column = {label: position for position, label in enumerate(sorted(names))}
    classes = [names[label] for label in column]
    return {
        stage: Split([images / row[0] for row in content[stage]], [column[row[1]] for row in content[stage]], classes)
        for stage in stages
    }


@dataclass(frozen=True)
class AdaptationSet:
    """One data set in CoOp's layout.

    Attributes:
        title: Its name in messages.
        images: The image root.
        split: The split file.
        template: The usual prompt, with `{}` for the class name.
        size: The published (classes, images), if it is a benchmark.
        export: For a set that a dependency ships: writes the image root and the split file.
    """

    title: str
    images: Source
    split: Source
    template: str
    size: tuple[int, int] | None = None
    export: Callable[[Path, Path], None] | None = None

    def load(self, root: Path, download: bool) -> dict[str, Split]:
        images, file = root / self.images.target, root / self.split.target
        if self.export is not None and not file.exists():
            self.export(images, file)
        ensure_present(self.title, (self.split, self.images), root, download)
        splits = read_coop_split(file, images)
        classes = splits["train"].classes
        if len(classes) < 2 or not splits["test"].paths:
            raise FewShotError(f"{file} must list at least two classes, and some test images.")
        if leaked := sorted(set(splits["train"].paths) & set(splits["test"].paths)):
            raise FewShotError(f"{file} lists {listing(leaked, 3)} in both train and test. Keep each in one list.")
        if self.size is not None:
            warn_if_partial(self.title, (len(classes), sum(len(split) for split in splits.values())), self.size)
        return splits


ADAPTATION_SETS = {
    "digits": AdaptationSet(
        title="Digits",
        images=Source("digits/images", hint="remove digits/split.json, and both are written again"),
        split=Source("digits/split.json"),
        template='a photo of the number: "{}".',
        export=export_digits,
    ),
    "eurosat": AdaptationSet(
        title="EuroSAT",
        images=Source(
            "eurosat/2750",
            "https://huggingface.co/datasets/torchgeo/eurosat/resolve/c877bcd43f099cd0196738f714544e355477f3fd/EuroSAT.zip",
            "c8fa014336c82ac7804f0398fcb19387",
            archive="zip",
            member="2750",
        ),
        split=Source("eurosat/split_zhou_EuroSAT.json", google_drive("1Ip7yaCWFi0eaOFUGga0lUdVi_DDQth1o")),
        template="a centered satellite photo of {}.",
        size=(10, 27_000),
    ),
}
