"""Augmentation of a whole episode at once, on the training device.

The random numbers are drawn with the episode and passed in, so a result depends on no global state.
"""

from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import affine_grid, grid_sample

from fewshot_gp.images import ImageFormat, to_pixels

Augmentation = Literal["none", "light"]

DRAWS = 8
"""Uniform numbers an image. Some are spare, so that a new augmentation leaves old runs' draws as they are."""

_SHIFT = 1 / 14


def augment(images: Tensor, draws: Tensor, kind: Augmentation, image_format: ImageFormat, mirror: bool) -> Tensor:
    """From stored uint8 [N, side, side, channels] to pixels in [0, 1], [N, channels, size, size].

    `none` is the test's centre crop. `light` moves that crop by up to 1/14 of its size, and mirrors half of the
    images if `mirror`. `draws` is uniform in [0, 1), [N, DRAWS].
    """
    if kind == "none":
        return image_format.centre_crop(images)
    size, side = image_format.size, image_format.stored_size
    # Whole pixels, so that training images are as sharp as test images.
    corner = (side - size) // 2 + ((2 * draws[:, :2] - 1) * _SHIFT * size).round()
    transform = draws.new_zeros(len(images), 2, 3)
    transform[:, 0, 0] = torch.where((draws[:, 2] < 0.5) & mirror, -size / side, size / side)
    transform[:, 1, 1] = size / side
    transform[:, :, 2] = (2 * corner + size) / side - 1
    with torch.autocast(images.device.type, enabled=False):
        grid = affine_grid(transform.float(), [len(images), image_format.channels, size, size], align_corners=False)
        return grid_sample(to_pixels(images), grid, mode="nearest", padding_mode="border", align_corners=False)
