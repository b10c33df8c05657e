"""Reading one image, and the pixel format of a network that is trained here."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pillow_heif
import torch
from PIL import Image, ImageOps, UnidentifiedImageError
from PIL.JpegImagePlugin import JpegImageFile
from torch import Tensor

from fewshot_gp.errors import FewShotError, brief

# Part of every cache key. Raise it when the same file starts to give other pixels.
READER_VERSION = 2

MOST_PIXELS = 256_000_000  # The largest camera sensors have 200 million.
# Encoders scale the short side up, so a sliver would take gigabytes.
MOST_ASPECT = 200

# Not all of Pillow's: it reads EPS by running Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "AVIF", "HEIF", "PPM")
_SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".avif", ".heic", ".heif"}

pillow_heif.register_heif_opener()
if Image.MAX_IMAGE_PIXELS is not None:  # Pillow's own limit refuses some phones' photographs, and is global.
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MOST_PIXELS)


class UnreadableImage(FewShotError):
    def __init__(self, path: object, reason: str) -> None:
        super().__init__(f"Cannot read the image {path} ({reason}). Replace or remove it.")
        self.path, self.reason = path, reason

    def __reduce__(self) -> tuple[type, tuple[object, str]]:
        return type(self), (self.path, self.reason)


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
        return hashlib.sha256(image.read_bytes()).digest()
    return hashlib.sha256(str(image.pixels.shape).encode() + image.pixels.tobytes()).digest()


def is_image(path: Path) -> bool:
    """Whether a file is meant as an image, by its name or else by its content. It may still be unreadable."""
    if path.suffix.lower() in _SUFFIXES:
        return True
    if not path.is_file():
        return False
    try:
        with Image.open(path, formats=_FORMATS):
            return True
    except Exception as error:  # Any other failure is of an image, and `read_image` will name it.
        return not isinstance(error, UnidentifiedImageError)


def read_image(source: ImageRef | Image.Image, reduction: int = 1) -> Image.Image:
    """The first frame, upright, in 8-bit RGB, with white behind what is transparent.

    `reduction` is the file's `jpeg_reduction`, by which each side is then divided.
    """
    if isinstance(source, PackedImage):
        return Image.fromarray(source.pixels)
    with _opened(source) as image:
        if not (isinstance(source, Path) and isinstance(image, JpegImageFile)):
            return _rgb(ImageOps.exif_transpose(image))
        if reduction > 1:
            image.draft(None, (image.width // reduction, image.height // reduction))
        ImageOps.exif_transpose(image, in_place=True)  # A photograph's copy takes a fifth as long as its decoding.
        return _rgb(image)


def jpeg_reduction(source: ImageRef | Image.Image, side: int | None) -> int:
    """8, 4, 2 or 1: how far a JPEG's decoder can shrink it, and leave twice `side`. It reads the header alone.

    The decoder's own scaling is crude, and the margin leaves the last step to the encoder's filter.
    """
    if not isinstance(source, Path):
        return 1
    with _opened(source) as image:
        room = min(image.size) // (2 * side) if side and isinstance(image, JpegImageFile) else 1
    return next((reduction for reduction in (8, 4, 2) if reduction <= room), 1)


@contextmanager
def _opened(source: Path | Image.Image) -> Iterator[Image.Image]:
    """An image within the limits. Whatever fails inside becomes an `UnreadableImage`."""
    too_large = f"it has more than the limit of {MOST_PIXELS // 10**6} million pixels"
    try:
        if isinstance(source, Path) and not source.is_file():  # Opening a pipe would wait for ever.
            raise ValueError("it is a broken link" if source.is_symlink() else "there is no such file")
        with Image.open(source, formats=_FORMATS) if isinstance(source, Path) else nullcontext(source) as image:
            if image.width * image.height > MOST_PIXELS:
                raise ValueError(too_large)
            if max(image.size) > MOST_ASPECT * min(image.size):
                raise ValueError(f"at {image.width} × {image.height}, its sides are past the limit of {MOST_ASPECT}:1")
            yield image
    except Image.DecompressionBombError as error:
        raise UnreadableImage(source, too_large) from error
    except UnidentifiedImageError as error:
        raise UnreadableImage(source, "it is empty, damaged, or in no supported image format") from error
    except Exception as error:  # Damaged bytes can raise almost any type.
        raise UnreadableImage(source, getattr(error, "strerror", None) or brief(error)) from error


def _rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # Pillow would turn every value above 255 into white.
        values, white = np.asarray(image), 1 if image.mode == "F" else 65535
        if not 0 <= values.min() <= values.max() <= white:
            raise ValueError(f"its pixels run from {values.min():g} to {values.max():g}, not within 0 to {white}")
        return Image.fromarray((values * np.float32(255 / white)).round().astype(np.uint8)).convert("RGB")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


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

    def decode(self, path: ImageRef | Image.Image) -> np.ndarray:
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
