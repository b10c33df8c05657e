"""The data sets for k-shot adaptation, where training and test images share their classes."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from fewshot_gp._util.download import Source, ensure_present, google_drive
from fewshot_gp.data.adaptation.layouts import (
    export_digits,
    read_aircraft,
    read_coop,
    read_imagenet,
    read_pacs,
    read_shifted_imagenet,
)
from fewshot_gp.data.image_set import ImageSet, warn_if_partial
from fewshot_gp.encoders.presets import PHOTO
from fewshot_gp.errors import FewShotError, listing


@dataclass(frozen=True)
class AdaptationSet:
    """The description of a data set whose training and test images share their classes.

    It says where the data lies under the data root, how to download it, and how to read it.

    Attributes:
        title: Its name in messages.
        images: The place and the source of the folder of images.
        split: The place and the source of the file that lists the splits, or the classes.
        template: The usual prompt, with `{}` for the class name. None selects open_clip's 80 prompts for ImageNet.
        sentences: Its name among the files of class descriptions that the paper uses, or None if it has none.
        size: The published numbers of classes and images, or None. A copy of another size gets a warning. For a set
            with `shifted`, they count only the test images.
        read: Maps the folder of images and the split file to the images of `train`, `val` and `test`. The default reads
            CoOp's JSON, with a list of `[path, label, class name]` for each of the three.
        export: For a set that a dependency ships, a function that writes the folder of images and the split file.
        shifted: For a test under distribution shift, such as ImageNet-R, the class folders that replace ImageNet's test
            images. Only their classes are scored.
        archive: What to download, if one archive holds both the images and the split file.

    Examples:
        ```python
        from fewshot_gp import plugins

        leaves = plugins.AdaptationSet(
            title="Leaves",
            images=plugins.Source("leaves/images"),
            split=plugins.Source("leaves/split.json"),
            template="a photo of a {} leaf.",
            sentences=None,
            size=None,
        )
        plugins.register_dataset("leaves", leaves)
        ```
    """

    title: str
    images: Source
    split: Source
    template: str | None
    sentences: str | None
    size: tuple[int, int] | None
    read: Callable[[Path, Path], dict[str, ImageSet]] = read_coop
    export: Callable[[Path, Path], None] | None = None
    shifted: Source | None = None
    archive: Source | None = None

    def load(self, root: Path, download: bool) -> dict[str, ImageSet]:
        """List the data set's images, after fetching whatever is missing.

        Args:
            root: The folder that holds all data sets.
            download: Whether missing parts may be downloaded.

        Returns:
            The images of `train`, `val` and `test`.

        Raises:
            FewShotError: If a part is missing, or a test image is also in another split.
        """
        images = root / self.images.target
        file = root / self.split.target
        if self.export is not None and not file.exists():
            self.export(images, file)
        if self.archive is not None:
            ensure_present(self.title, [self.archive], root, download)
        sources = [source for source in (self.split, self.images, self.shifted) if source]
        ensure_present(self.title, sources, root, download)
        splits = self.read(images, file)
        found = len(splits["train"].classes), sum(len(split) for split in splits.values())
        if self.shifted is not None:
            splits["test"] = read_shifted_imagenet(root / self.shifted.target, file, splits["train"])
            warn_if_partial("ImageNet's training set", (found[0], len(splits["train"])), _IMAGENET_TRAIN)
            found = len(set(splits["test"].targets)), len(splits["test"])
        if len(splits["train"].classes) < 2 or not splits["test"].images:
            raise FewShotError(f"{self.title} in {root} must have at least two classes, and some test images.")
        tested = set(splits["test"].images)
        for stage in ("train", "val"):
            if leaked := [path for path in splits[stage].images if path in tested]:
                raise FewShotError(
                    f"{file} lists {listing(leaked, 3)} in both {stage} and test. Keep each in one list."
                )
        if self.size is not None:
            warn_if_partial(self.title, found, self.size)
        return splits


def _coop_split(folder: str, name: str, drive_id: str) -> Source:
    return Source(f"{folder}/split_zhou_{name}.json", google_drive(drive_id))


_VGG = "https://www.robots.ox.ac.uk/~vgg/data"
_IMAGENET_TRAIN = (1000, 1_281_167)
_IMAGENET = AdaptationSet(
    "ImageNet",
    Source("imagenet/images", hint="train/<wnid>/ and val/<wnid>/ of ILSVRC 2012, from image-net.org"),
    Source("imagenet/classnames.txt", google_drive("1-61f_ol79pViBFDG_IDlUQSwoLcn2XXF")),
    None, "imagenet", (1000, 1_331_167), read_imagenet,
)  # fmt: skip


def _shifted(title: str, folder: str, size: tuple[int, int]) -> AdaptationSet:
    return replace(_IMAGENET, title=title, size=size, shifted=Source(folder, hint=f"the class folders of {title}"))


_PACS = AdaptationSet(
    "PACS",
    Source("PACS", hint="the folders of PACS's four domains"),
    Source("PACS/photo", hint="the class folders of PACS's photographs"),
    "a picture of a {}.", None, (7, 1_670), read_pacs,
    archive=Source("PACS", google_drive("1JFr8f805nMUelQWWmfnJR3y4_SYoN5Pd"), None, "zip", "kfold"),
)  # fmt: skip
# Every domain is tested by a model that has these photographs for training and validation.
_PACS_TRAINING_AND_VALIDATION_PHOTOS = 1_002


def _pacs_domain(domain: str, images: int) -> AdaptationSet:
    read = partial(read_pacs, tested_domain=domain)
    size = (7, _PACS_TRAINING_AND_VALIDATION_PHOTOS + images)
    return replace(_PACS, title=f"PACS ({domain})", size=size, read=read)


# fmt: off
ADAPTATION_SETS = {
    "caltech101": AdaptationSet(
        "Caltech101",
        Source("caltech-101/101_ObjectCategories", "https://data.caltech.edu/records/mzrjq-6wc02/files/caltech-101.zip",
               "3138e1922a9193bfa496528edbbc45d0", "zip", "101_ObjectCategories",
               inner="caltech-101/101_ObjectCategories.tar.gz"),
        _coop_split("caltech-101", "Caltech101", "1hyarUivQE36mY6jSomru6Fjd-JzwcCzN"),
        PHOTO, "caltech", (100, 8_242),
    ),
    "digits": AdaptationSet(
        "Digits",
        Source("digits/images", hint="remove digits/split.json, and both are written again"),
        Source("digits/split.json"),
        'a photo of the number: "{}".', None, None, export=export_digits,
    ),
    "dtd": AdaptationSet(
        "DTD",
        Source("dtd/images", f"{_VGG}/dtd/download/dtd-r1.0.1.tar.gz",
               "fff73e5086ae6bdbea199a49dfb8a4c1", "gztar", "dtd/images"),
        _coop_split("dtd", "DescribableTextures", "1u3_QfB467jqHgNXC00UIzbLZRQCg2S7x"),
        "{} texture.", "dtd", (47, 5_640),
    ),
    "eurosat": AdaptationSet(
        "EuroSAT",
        Source("eurosat/2750", "https://huggingface.co/datasets/torchgeo/eurosat/resolve/"
               "c877bcd43f099cd0196738f714544e355477f3fd/EuroSAT.zip",
               "c8fa014336c82ac7804f0398fcb19387", "zip", "2750"),
        _coop_split("eurosat", "EuroSAT", "1Ip7yaCWFi0eaOFUGga0lUdVi_DDQth1o"),
        "a centered satellite photo of {}.", "eurosat", (10, 27_000),
    ),
    "fgvc_aircraft": AdaptationSet(
        "FGVC-Aircraft",
        Source("fgvc_aircraft/images", hint="data/images of fgvc-aircraft-2013b.tar.gz"),
        Source("fgvc_aircraft/variants.txt", hint="the text files in data/ of fgvc-aircraft-2013b.tar.gz"),
        "a photo of a {}, a type of aircraft.", "fgvc", (100, 10_000), read_aircraft,
        archive=Source("fgvc_aircraft", f"{_VGG}/fgvc-aircraft/archives/fgvc-aircraft-2013b.tar.gz",
                       None, "gztar", "fgvc-aircraft-2013b/data"),
    ),
    "flowers102": AdaptationSet(
        "Flowers102",
        Source("oxford_flowers/jpg", f"{_VGG}/flowers/102/102flowers.tgz",
               "52808999861908f626f3c1f4e79d11fa", "gztar", "jpg"),
        _coop_split("oxford_flowers", "OxfordFlowers", "1Pp0sRXzZFZq15zVOzKjKBu4A9i01nozT"),
        "a photo of a {}, a type of flower.", "oxford_flowers", (102, 8_189),
    ),
    "food101": AdaptationSet(
        "Food101",
        Source("food-101/images", "http://data.vision.ee.ethz.ch/cvl/food-101.tar.gz",
               "85eeb15f3717b99a5da872d97d918f87", "gztar", "food-101/images"),
        _coop_split("food-101", "Food101", "1QK0tGi096I0Ba6kggatX1ee6dJFIcEJl"),
        "a photo of a {}, a type of food.", "food101", (101, 101_000),
    ),
    "oxford_pets": AdaptationSet(
        "OxfordPets",
        Source("oxford_pets/images", f"{_VGG}/pets/data/images.tar.gz",
               "5c4f3ee8e5d25df40f4fd59a7f44e54c", "gztar", "images"),
        _coop_split("oxford_pets", "OxfordPets", "1501r8Ber4nNKvmlFVQZ8SeUHTcdTTEqs"),
        "a photo of a {}, a type of pet.", "oxford_pets", (37, 7_349),
    ),
    "stanford_cars": AdaptationSet(
        "StanfordCars",
        Source("stanford_cars", hint="the folders cars_train and cars_test of Stanford Cars"),
        _coop_split("stanford_cars", "StanfordCars", "1ObCFbaAgVu0I-k_Au-gIUcefirdAuizT"),
        PHOTO, "stanford_cars", (196, 16_185),
    ),
    "sun397": AdaptationSet(
        "SUN397",
        Source("sun397/SUN397", hint="the folder SUN397 of SUN397.tar.gz"),
        _coop_split("sun397", "SUN397", "1y2RD81BYuiyvebdN-JymPfyWYcd8_MUq"),
        PHOTO, "sun397", (397, 39_700),
    ),
    "ucf101": AdaptationSet(
        "UCF101",
        Source("ucf101/UCF-101-midframes", google_drive("10Jqome3vtUA2keJkNanAiFpgbyC9Hc2O"),
               None, "zip", "UCF-101-midframes"),
        _coop_split("ucf101", "UCF101", "1I0S0q91hJfsV9Gf4xDIjgDq4AqBNJb1y"),
        "a photo of a person doing {}.", "ucf101", (101, 13_320),
    ),
    "imagenet": _IMAGENET,
    "imagenet_v2": _shifted("ImageNet-V2", "imagenetv2/imagenetv2-matched-frequency-format-val", (1000, 10_000)),
    "imagenet_sketch": _shifted("ImageNet-Sketch", "imagenet-sketch/images", (1000, 50_889)),
    "imagenet_a": _shifted("ImageNet-A", "imagenet-adversarial/imagenet-a", (200, 7_500)),
    "imagenet_r": _shifted("ImageNet-R", "imagenet-rendition/imagenet-r", (200, 30_000)),
    "pacs": _PACS,
    "pacs_art_painting": _pacs_domain("art_painting", 2_048),
    "pacs_cartoon": _pacs_domain("cartoon", 2_344),
    "pacs_sketch": _pacs_domain("sketch", 3_929),
}
# fmt: on
