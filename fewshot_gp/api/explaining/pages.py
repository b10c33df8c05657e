"""Answers, explanations and models as HTML that holds its own pictures."""

import base64
import functools
import io
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

from fewshot_gp.api.answers import Answer
from fewshot_gp.api.example_files import ExampleFiles
from fewshot_gp.api.heads import SupportHead
from fewshot_gp.api.image_model import ImageModel
from fewshot_gp.images.reading import UnreadableImage, read_header, read_image
from fewshot_gp.images.scans import Scans
from fewshot_gp.records import ImageRecord

_LARGE = 224  # The sides of pictures, in pixels.
_SMALL = 96
_EACH_WAY = 3  # The labelled images that are shown for an answer, and against it.
_IN_A_NOTEBOOK = 48  # The most answers or classes that a notebook shows.
_OF_A_CLASS = 6  # The most labelled images that it shows of one class.


def data_url(picture: Image.Image, side: int) -> str:
    """Return a `picture` as the data URL of a JPEG whose longer side is at most `side`."""
    picture = picture.copy()
    picture.thumbnail((side, side))
    stream = io.BytesIO()
    picture.save(stream, "JPEG", quality=80)
    return "data:image/jpeg;base64," + base64.b64encode(stream.getvalue()).decode()


class Thumbnails:
    """Makes a page's small pictures, and notes where they came from.

    Attributes:
        files: The image files that have been shown.
        examples: The file of each labelled image that was asked for, or None if it is missing.
    """

    def __init__(self, scans: Scans, example_files: ExampleFiles, side: int = _SMALL) -> None:
        self.side = side
        self.scans = scans
        self.example_files = example_files
        self.files: set[Path] = set()
        self.examples: dict[ImageRecord, Path | None] = {}
        self._made: dict[Path, str | None] = {}

    def of_example(self, record: ImageRecord) -> str | None:
        """Return a data URL of a labelled image, or None if no file has the pixels that were learnt."""
        if record not in self.examples:
            self.examples[record] = self.example_files.find(record)
        return self.of_file(self.examples[record])

    def of_file(self, name: str | Path | None) -> str | None:
        """Return a data URL, or None for an image that was given in memory or can no longer be read."""
        if name is None:
            return None
        path = Path(name)
        if path not in self._made:
            try:
                picture = read_image(path, read_header(path, self.scans).reduction(self.side), self.scans)
            except (UnreadableImage, OSError):
                self._made[path] = None
            else:
                self._made[path] = data_url(picture, self.side)
                self.files.add(path)
        return self._made[path]


def _lit(image: Image.Image, heat_map: np.ndarray) -> str:
    """Return a data URL of the image, dimmed where its heat map shows no evidence."""
    scale = _LARGE / max(image.size)
    image = image.resize([max(1, round(side * scale)) for side in image.size])
    heat = np.asarray(Image.fromarray(np.float32(heat_map)).resize(image.size, Image.Resampling.BILINEAR))
    light = (1.5 * heat).clip(0, 1)[..., None]
    dimmed = 0.25 * np.asarray(image.convert("L"))[..., None] + (10, 15, 45)
    return data_url(Image.fromarray((light * np.asarray(image) + (1 - light) * dimmed).astype(np.uint8)), _LARGE)


def macros(thumbnails: Thumbnails) -> Any:
    """Return the macros of pages.html.jinja, which give HTML when called."""
    loader = PackageLoader(__package__, ".")
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    environment.globals.update(thumbnail=thumbnails.of_file, each_way=_EACH_WAY)
    environment.globals.update(example_thumbnail=thumbnails.of_example, record_named=thumbnails.example_files.named)
    environment.globals.update(large=functools.partial(data_url, side=_LARGE), lit=_lit, name_of=lambda x: Path(x).name)
    return environment.get_template("pages.html.jinja").module


class Answers(list[Answer]):
    """A list of answers, which a notebook shows as a table with pictures.

    Args:
        answers: The answers.
        scans: How images of many bits, bands or planes are read for display.
        example_files: Finds the files of the labelled images.
    """

    def __init__(self, answers: Iterable[Answer], scans: Scans, example_files: ExampleFiles) -> None:
        super().__init__(answers)
        self._scans = scans
        self._example_files = example_files

    def _repr_html_(self) -> str:
        return str(macros(Thumbnails(self._scans, self._example_files)).answers(self[:_IN_A_NOTEBOOK], len(self)))


def of_classifier(model: ImageModel) -> str:
    """Return HTML that shows a fitted `model`: its method, its expected accuracy, and some images of each class."""
    saved, head = model.saved, model.head
    low, high = head.held_out.accuracy_interval()
    facts = {"method": saved.method, "encoders": ", ".join(model.used_networks.names) or "its own network"}
    facts["accuracy"] = f"{low:.0%} to {high:.0%} on new images, as a 90% interval"
    rows = head if isinstance(head, SupportHead) else getattr(saved.predictor, "train", None)
    classes: dict[str, list[ImageRecord]] = {name: [] for name in head.classes}
    for image, label in zip(head.images, () if rows is None else rows.labels.tolist(), strict=False):
        classes[head.classes[label]].append(image)
    page = macros(Thumbnails(model.scans, model.example_files))
    return str(page.model(facts, [*classes.items()][:_IN_A_NOTEBOOK], len(classes), _OF_A_CLASS))
