"""From image files to patch tokens. They are not cached, since an image's tokens are larger than most images."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor

from fewshot_gp._util.batching import batched, chunks, one_ahead
from fewshot_gp.encoders.patches import PatchReader, Tokens
from fewshot_gp.encoders.settings import EncodingSettings
from fewshot_gp.encoders.shortcuts import AttentionByProducts
from fewshot_gp.errors import FewShotError
from fewshot_gp.features.views import readers
from fewshot_gp.images.reading import UnreadableImage, read_header, read_image

Copies = Callable[[Image.Image], list[Image.Image]]
"""A function from an image to the pictures that the network is shown in its place."""


class PatchBatch(NamedTuple):
    """The patch tokens of a group of images.

    Attributes:
        items: The images.
        errors: For each image, why it cannot be read, or None.
        sizes: The upright width and height of each readable image.
        tokens: What each look finds in the readable images. Empty if there is none.
    """

    items: list[Any]
    errors: list[str | None]
    sizes: list[tuple[int, int]]
    tokens: list[Tokens]


class _Decoded(NamedTuple):
    error: str | None
    size: tuple[int, int]
    inputs: list[list[Tensor]]


@dataclass(frozen=True)
class PatchExtractor:
    """Runs a vision transformer over images, while threads decode the next ones.

    Attributes:
        name: The encoder's name, for messages.
        reader: The encoder, with the passes that it makes over each image.
        settings: How the images are read, and at which precision it runs.
        device: Where it runs.
        workers: The number of threads that read.
    """

    name: str
    reader: PatchReader
    settings: EncodingSettings
    device: torch.device
    workers: int

    def batches(self, images: Iterable[Any], size: int, copies: Copies = lambda image: [image]) -> Iterator[PatchBatch]:
        """Yield the tokens of any number of images. An unreadable one gets a reason, and stops no other.

        Args:
            images: Files, or images in memory.
            size: The number of images in a batch.
            copies: What the network is shown of each image. Their tokens follow one another.
        """
        self.reader.encoder.network.to(self.device)
        with readers(self.workers) as pool:
            begun = (
                (items, pool.map(lambda item: self._decode(item, copies), items)) for items in batched(images, size)
            )
            for items, decoding in one_ahead(begun):
                decoded = list(decoding)
                sizes = [image.size for image in decoded if image.error is None]
                pictures = [inputs for image in decoded for inputs in image.inputs]
                yield PatchBatch(items, [image.error for image in decoded], sizes, self._tokens(pictures))

    def _decode(self, item: Any, copies: Copies) -> _Decoded:
        side = max(max(tiling.size) for tiling in self.reader.tilings) if self.settings.reduce_jpegs else None
        try:
            header = read_header(item, self.settings.scans)
            image = read_image(item, header.reduction(side), self.settings.scans)
        except UnreadableImage as error:
            return _Decoded(error.reason, (0, 0), [])
        size = image.size
        if header.reduction(side) > 1:  # The header's size is the full one, but from before the image was made upright.
            shorter, longer = sorted(header.size)
            size = (longer, shorter) if image.width > image.height else (shorter, longer)
        return _Decoded(None, size, [self.reader.prepare(picture) for picture in copies(image)])

    @torch.no_grad()
    def _tokens(self, pictures: list[list[Tensor]]) -> list[Tokens]:
        # On a CPU one picture at a time is as fast, and its rounding then does not depend on the others.
        parts = []
        for some in chunks(pictures, 1 if self.device.type == "cpu" else 8):
            inputs = [torch.stack(of_a_look).to(self.device) for of_a_look in zip(*some, strict=True)]
            with self.settings.autocast(self.device), AttentionByProducts():
                parts.append(self.reader.read(inputs))
        found = []
        for of_a_look in zip(*parts, strict=True):
            outputs = [part.output for part in of_a_look if part.output is not None]
            found.append(
                Tokens(torch.cat([part.patches for part in of_a_look]), torch.cat(outputs) if outputs else None)
            )
        if not all(tokens.patches.sum().isfinite() for tokens in found):
            raise FewShotError(
                f"{self.name} gave non-finite features. Set the precision to float32, or check its weights."
            )
        return found
