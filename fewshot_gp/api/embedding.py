"""From files to a model's features, a batch at a time."""

import itertools
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor

from fewshot_gp.data.folders import images_under
from fewshot_gp.encoders.frozen import FrozenEncoder
from fewshot_gp.encoders.images import ImageFormat, UnreadableImage, read_image
from fewshot_gp.errors import FewShotError, listing

log = logging.getLogger(__name__)

Source = str | os.PathLike[str] | Image.Image
Item = Path | Image.Image

_NAMED = 3


class Reader(NamedTuple):
    """An RGB image to one input, and a stack of inputs to one row each."""

    preprocess: Callable[[Image.Image], Tensor]
    forward: Callable[[Tensor], Tensor]

    @staticmethod
    def of_encoder(encoder: FrozenEncoder) -> "Reader":
        return Reader(encoder.preprocess, encoder.image_features)

    @staticmethod
    def of_pixels(image_format: ImageFormat) -> "Reader":
        return Reader(lambda image: torch.tensor(image_format.decode(image)), image_format.centre_crop)


class Batch(NamedTuple):
    """`encoded` has one tensor a reader, with a row for each item whose `errors` entry is None."""

    items: list[Item]
    errors: list[str | None]
    encoded: list[Tensor]


def as_items(sources: Source | Iterable[Source]) -> Iterator[Item]:
    """Folders give the images at any depth under them, as they are reached."""
    named, ignored = list[Path](), 0

    def ignore(path: Path) -> None:
        nonlocal ignored
        ignored += 1
        named.extend([path] * (ignored <= _NAMED))

    for source in [sources] if isinstance(sources, str | os.PathLike | Image.Image) else sources:
        if isinstance(source, Image.Image):
            yield source
        elif not isinstance(source, str | os.PathLike):
            raise FewShotError(f"An image is a path or a PIL image, not {type(source).__name__}.")
        elif (path := Path(source).expanduser()).is_dir():
            yield from images_under(path, ignore)
        else:
            yield path
    if ignored:
        log.warning(f"Left out {ignored:,} files that are not images, such as {listing(named)}.")


def encode(items: Iterable[Item], readers: Sequence[Reader], device: torch.device, batch_size: int) -> Iterator[Batch]:
    def inputs(item: Item) -> list[Tensor] | str:
        try:
            image = read_image(item)
        except UnreadableImage as error:
            return error.reason
        return [reader.preprocess(image) for reader in readers]

    remaining = iter(items)
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        while part := list(itertools.islice(remaining, batch_size)):
            read = list(pool.map(inputs, part))
            columns = zip(*(row for row in read if isinstance(row, list)), strict=True)
            with torch.no_grad():
                encoded = [r.forward(torch.stack(x).to(device)) for r, x in zip(readers, columns, strict=False)]
            yield Batch(part, [row if isinstance(row, str) else None for row in read], encoded)
