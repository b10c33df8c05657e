"""Reading one image, and the pixel format of a network that is trained here."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from fewshot_gp.errors import FewShotError, brief
from fewshot_gp.files import file_digest

# Part of every cache key. Raise it when the same file starts to give other pixels.
READER_VERSION = 1


@dataclass(frozen=True, order=True)
class PackedImage:
    """Row `row` of an array of images that `file` holds. `pixels` is uint8 [H, W, 3]."""

    file: Path
    row: int
    pixels: np.ndarray = field(compare=False, repr=False)

    def __str__(self) -> str:
        return f"image {self.row} of {self.file}"


ImageRef = Path | PackedImage


def image_digest(image: ImageRef) -> bytes:
    """The SHA-256 of an image's content."""
    if isinstance(image, Path):
        return file_digest(image)
    return hashlib.sha256(str(image.pixels.shape).encode() + image.pixels.tobytes()).digest()


def read_image(path: ImageRef) -> Image.Image:
    """The file as an upright RGB image."""
    if isinstance(path, PackedImage):
        return Image.fromarray(path.pixels)
    try:
        with Image.open(path) as image:
            return ImageOps.exif_transpose(image).convert("RGB")
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise FewShotError(f"Cannot read the image {path} ({brief(error)}). Replace or remove it.") from error


def random_crop(image: Image.Image, random: np.random.Generator) -> Image.Image:
    """Half to all of the area, between 3:4 and 4:3 where that fits; made square, and mirrored half the time."""
    area = random.uniform(0.5, 1) * image.width * image.height
    aspect = (4 / 3) ** random.uniform(-1, 1)
    width, height = min(image.width, (area * aspect) ** 0.5), min(image.height, (area / aspect) ** 0.5)
    left, top = random.uniform(0, image.width - width), random.uniform(0, image.height - height)
    box = (left, top, min(left + width, image.width), min(top + height, image.height))
    crop = image.resize((min(image.size), min(image.size)), Image.Resampling.BICUBIC, box)
    return ImageOps.mirror(crop) if random.random() < 0.5 else crop


@dataclass(frozen=True)
class ImageFormat:
    """How an image becomes a network's input.

    Attributes:
        size: The side of the square that the network sees.
        margin: Images are resized to `margin · size`, which leaves room to crop.
        ink: Whether images are drawings: one grey channel, with ink as 1 and paper as 0.
    """

    size: int
    margin: float = 1.15
    ink: bool = False

    @property
    def channels(self) -> int:
        return 1 if self.ink else 3

    @property
    def stored_size(self) -> int:
        return int(self.size * self.margin)

    def decode(self, path: ImageRef) -> np.ndarray:
        """The file as uint8 [stored_size, stored_size, channels]."""
        image = read_image(path)
        if self.ink:
            image = ImageOps.invert(image.convert("L"))
        side = self.stored_size
        return np.asarray(image.resize((side, side), Image.Resampling.BILINEAR)).reshape(side, side, self.channels)

    def centre_crop(self, images: Tensor) -> Tensor:
        """uint8 [N, stored_size, stored_size, channels] to pixels in [0, 1], [N, channels, size, size]."""
        start = (self.stored_size - self.size) // 2
        window = slice(start, start + self.size)
        return to_pixels(images[:, window, window])


def to_pixels(images: Tensor) -> Tensor:
    """uint8 [N, H, W, channels] to float32 in [0, 1], [N, channels, H, W]."""
    return images.permute(0, 3, 1, 2).to(torch.float32) / 255
