"""Altered copies of a good image, which stand in for other good parts, and for a defective one."""

import numpy as np
from PIL import Image, ImageDraw, ImageEnhance

_ANGLE = 5  # Degrees.
_SHIFT = 0.02  # Of the image's sides.
_STRETCH = 0.06
_BRIGHTNESS = 0.15
_BLOT_RADIUS = 1 / 16  # Of the side of a square with the image's area.


def turned(image: Image.Image, angle: float) -> Image.Image:
    """Return an image turned anticlockwise by `angle` degrees in its own frame, with its corners mirrored in."""
    margin = max(image.size) // 2
    padded = Image.fromarray(np.pad(np.asarray(image), ((margin, margin), (margin, margin), (0, 0)), "reflect"))
    box = margin, margin, margin + image.width, margin + image.height
    return padded.rotate(angle, Image.Resampling.BILINEAR).crop(box)


def jogged(image: Image.Image) -> list[Image.Image]:
    """Return two copies of an RGB image that are turned, shifted, stretched and lit a little, in opposite ways."""
    width, height = image.size
    wide = _STRETCH * width, _SHIFT * height, width, height
    tall = 0, 0, (1 - _SHIFT) * width, (1 - _STRETCH) * height
    copies = []
    for sign, box in ((1, wide), (-1, tall)):
        moved = turned(image, sign * _ANGLE).resize(image.size, Image.Resampling.BICUBIC, box)
        copies.append(ImageEnhance.Brightness(moved).enhance(1 + sign * _BRIGHTNESS))
    return copies


def blotted(image: Image.Image) -> Image.Image:
    """Return a copy of an RGB image with a plain defect: a disc near its middle, in black or white for contrast."""
    radius = _BLOT_RADIUS * (image.width * image.height) ** 0.5
    x, y = 0.45 * image.width, 0.55 * image.height
    box = x - radius, y - radius, x + radius, y + radius
    is_dark = np.asarray(image.getpixel((int(x), int(y)))).mean() < 128
    copy = image.copy()
    ImageDraw.Draw(copy).ellipse(box, "white" if is_dark else "black")
    return copy
