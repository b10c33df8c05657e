"""Reading one image, and the pixel format of a network that is trained here."""

import functools
import hashlib
import io
import logging
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps, PngImagePlugin, UnidentifiedImageError
from PIL.JpegImagePlugin import JpegImageFile
from torch import Tensor

from fewshot_gp._util.extras import has_extra, how_to_install
from fewshot_gp.encoders.scans import AS_STORED, Range, Raster, Scans, colours, extent_of, of_array, of_tiff, to_image
from fewshot_gp.errors import FewShotError, brief

log = logging.getLogger(__name__)

# Part of every cache key. Raise it when the same file starts to give other pixels.
READER_VERSION = 2

MOST_PIXELS = 256_000_000  # The largest camera sensors have 200 million.
# Encoders scale the short side up, so a sliver would take gigabytes.
MOST_ASPECT = 200

# Not all of Pillow's: it reads EPS by running Ghostscript.
_FORMATS = ["JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "AVIF", "PPM"]
SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".avif", ".heic", ".heif"}
_TIFF, _HEIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"), (b"ftyphei", b"ftyphev", b"ftypmif1", b"ftypmsf1")
_PNG_DEPTH = 24  # The place of that byte in a file.
_TURNS = {2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM", 5: "TRANSPOSE", 6: "ROTATE_270"}
_TURNS |= {7: "TRANSVERSE", 8: "ROTATE_90"}
_LOADING = threading.Lock()  # A caller's image may be given twice, and Pillow reads its file when first asked.

if has_extra("heic"):
    import pillow_heif

    pillow_heif.register_heif_opener()
    _FORMATS.append("HEIF")
# Pillow's limits are global. Its own refuse some phones' photographs, and the history that editors leave in a PNG.
if Image.MAX_IMAGE_PIXELS is not None:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MOST_PIXELS)
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, 2**28)
PngImagePlugin.MAX_TEXT_MEMORY = max(PngImagePlugin.MAX_TEXT_MEMORY, 2**28)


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


@dataclass(frozen=True, eq=False)
class HeldImage:
    """An image in memory: a file's bytes, a PIL image or an array. Messages and models call it `name`."""

    content: bytes | Image.Image | np.ndarray = field(repr=False)
    name: str = "in memory"

    def __str__(self) -> str:
        return self.name


ImageRef = Path | PackedImage | HeldImage


class Header(NamedTuple):
    """`is_scan` says whether `Scans` may decide its pixels."""

    size: tuple[int, int]
    is_jpeg: bool = False
    is_scan: bool = False

    def reduction(self, side: int | None) -> int:
        """8, 4, 2 or 1: how far a JPEG's decoder can shrink it, and leave twice `side`.

        The decoder's own scaling is crude, and the margin leaves the last step to the encoder's filter.
        """
        room = min(self.size) // (2 * side) if side and self.is_jpeg else 1
        return next((reduction for reduction in (8, 4, 2) if reduction <= room), 1)


def image_digest(image: ImageRef) -> bytes:
    """The SHA-256 of an image's content."""
    if isinstance(image, Path):
        return hashlib.sha256(image.read_bytes()).digest()
    if isinstance(image, PackedImage):
        return hashlib.sha256(str(image.pixels.shape).encode() + image.pixels.tobytes()).digest()
    if isinstance(image.content, bytes):
        return hashlib.sha256(image.content).digest()
    with _opened(image) as found:
        values, turn = (found.read(), found.orientation) if isinstance(found, Raster) else (read_image(image), 1)
    values = np.asarray(values)
    return hashlib.sha256(f"{values.shape}{values.dtype}{turn}".encode() + values.tobytes()).digest()


def files_of(images: Iterable[ImageRef]) -> set[Path]:
    """Return the files that hold these images. An image in memory has none."""
    places = (image.file if isinstance(image, PackedImage) else image for image in images)
    return {place for place in places if isinstance(place, Path)}


def is_image(path: Path) -> bool:
    """Whether a file is meant as an image, by its name or else by its content. It may still be unreadable."""
    if path.suffix.lower() in SUFFIXES:
        return True
    if not path.is_file():
        return False
    try:
        with Image.open(path, formats=_FORMATS):
            return True
    except Exception as error:  # Any other failure is of an image, and `read_image` will name it.
        return not isinstance(error, UnidentifiedImageError)


def read_image(source: ImageRef | Image.Image, reduction: int = 1, scans: Scans = AS_STORED) -> Image.Image:
    """The first frame, upright, in 8-bit RGB, with white behind what is transparent.

    `reduction` is from the file's `Header`, and each side is divided by it.
    """
    if isinstance(source, PackedImage):
        return Image.fromarray(source.pixels)
    with _opened(source, scans) as found:
        if isinstance(found, Raster):
            return _upright_rgb(to_image(found, scans), found.orientation)
        if reduction > 1 and isinstance(found, JpegImageFile):
            found.draft(None, (found.width // reduction, found.height // reduction))
        found.load()
        image = _upright_rgb(found, _orientation(found, source))
        is_callers = image is getattr(source, "content", source)
        return image.copy() if is_callers else image  # A photograph's copy takes a fifth as long as its decoding.


def read_header(source: ImageRef | Image.Image, scans: Scans = AS_STORED) -> Header:
    if isinstance(source, PackedImage):
        return Header((source.pixels.shape[1], source.pixels.shape[0]))
    with _opened(source, scans) as found:
        is_file = isinstance(getattr(source, "content", source), Path | bytes)
        return Header(found.size, is_file and isinstance(found, JpegImageFile), isinstance(found, Raster))


def read_extent(source: ImageRef, scans: Scans) -> Range | None:
    """The values that a scan of more than 8 bits uses."""
    with _opened(source, scans) as found:
        return extent_of(colours(found, scans.bands)[0]) if isinstance(found, Raster) else None


def jpeg_reduction(source: ImageRef | Image.Image, side: int | None) -> int:
    return read_header(source).reduction(side)


@contextmanager
def _opened(source: ImageRef | Image.Image, scans: Scans = AS_STORED) -> Iterator[Image.Image | Raster]:
    """An image within the limits, not yet decoded. Whatever fails inside becomes an `UnreadableImage`."""
    too_large = f"it has more than the limit of {MOST_PIXELS // 10**6} million pixels"
    try:
        with ExitStack() as stack:
            found = _open(source, scans, stack)
            width, height = found.size
            if width * height > MOST_PIXELS:
                raise ValueError(too_large)
            if max(found.size) > MOST_ASPECT * min(found.size):
                raise ValueError(f"at {width} × {height}, its sides are past the limit of {MOST_ASPECT}:1")
            yield found
    except UnreadableImage:
        raise
    except Image.DecompressionBombError as error:
        raise UnreadableImage(source, too_large) from error
    except UnidentifiedImageError as error:
        raise UnreadableImage(source, "it is empty, damaged, or in no supported image format") from error
    except Exception as error:  # Damaged bytes can raise almost any type.
        raise UnreadableImage(source, getattr(error, "strerror", None) or brief(error)) from error


def _open(source: ImageRef | Image.Image, scans: Scans, stack: ExitStack) -> Image.Image | Raster:
    content = source.content if isinstance(source, HeldImage) else source
    if isinstance(content, np.ndarray):
        return of_array(content)
    if isinstance(content, Image.Image):
        with _LOADING:
            content.load()
        return _as_grey_scan(content, source) or content
    if isinstance(content, Path) and not content.is_file():  # Opening a pipe would wait for ever.
        raise ValueError("it is a broken link" if content.is_symlink() else "there is no such file")
    stream: BinaryIO = stack.enter_context(content.open("rb")) if isinstance(content, Path) else io.BytesIO(content)  # type: ignore[arg-type]
    head = stream.read(32)
    stream.seek(0)
    if head.startswith(_TIFF):
        import tifffile

        if raster := of_tiff(stack.enter_context(tifffile.TiffFile(stream)), bool(scans.bands)):
            return raster
    try:
        image = stack.enter_context(Image.open(stream, formats=_FORMATS))
    except UnidentifiedImageError as error:
        if head[4:].startswith(_HEIC) and "HEIF" not in _FORMATS:
            raise ValueError(f"it is HEIC, which needs {how_to_install('heic')}") from error
        raise
    if image.format == "PNG" and head[_PNG_DEPTH] == 16 and not image.mode.startswith("I"):  # Pillow keeps 8 bits.
        return Raster(image.size, functools.partial(_deep_png, stream), has_bands=False)
    return _as_grey_scan(image, source) or image


def _as_grey_scan(image: Image.Image, source: object) -> Raster | None:
    if not image.mode.startswith(("I", "F")):  # Of these, Pillow would turn every value above 255 into white.
        return None
    turn = 1 if image.format == "TIFF" else _orientation(image, source)  # Pillow turns a TIFF as it loads.
    return Raster(image.size, lambda: np.asarray(image)[..., None], has_bands=False, orientation=turn)


def _deep_png(stream: BinaryIO) -> np.ndarray:
    import imagecodecs

    stream.seek(0)
    return imagecodecs.png_decode(stream.read())


def _orientation(image: Image.Image, source: object) -> int:
    """Of an image whose pixels may be good though its EXIF is not."""
    try:
        exif = Image.Image.getexif(image)  # A PNG's own method would decode it.
        return int(exif.get(ExifTags.Base.Orientation, 1))
    except Exception as error:  # Damaged bytes can raise almost any type.
        log.warning(f"The EXIF data of {source} is damaged ({brief(error, 60)}), so it is read as it is stored.")
        return 1


def _upright_rgb(image: Image.Image, orientation: int) -> Image.Image:
    if orientation in _TURNS:
        image = image.transpose(Image.Transpose[_TURNS[orientation]])
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def random_crop(image: Image.Image, random: np.random.Generator, least: float = 0.5) -> Image.Image:
    """From `least` to all of the area, between 3:4 and 4:3 where that fits; made square, and mirrored half the time."""
    area = random.uniform(least, 1) * image.width * image.height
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

    def decode(self, path: ImageRef | Image.Image, scans: Scans = AS_STORED) -> np.ndarray:
        """The file as uint8 [stored_size, stored_size, channels]."""
        return self.resized(read_image(path, scans=scans))

    def resized(self, image: Image.Image) -> np.ndarray:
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
