"""Networks that episodic methods train from scratch."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from fewshot_gp.errors import FewShotError, choose
from fewshot_gp.images import ImageFormat

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


class Standardise(nn.Module):
    """ImageNet's normalisation of RGB pixels in [0, 1], [N, 3, H, W]."""

    mean: Tensor
    std: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(IMAGENET_MEAN)[:, None, None], persistent=False)
        self.register_buffer("std", torch.tensor(IMAGENET_STD)[:, None, None], persistent=False)

    def forward(self, pixels: Tensor) -> Tensor:
        return (pixels - self.mean) / self.std


def conv4(image_format: ImageFormat) -> nn.Module:
    """Four blocks of 3×3 convolution with 64 channels, batch norm, ReLU and 2×2 max pooling.

    [N, channels, S, S] to [N, 64 · ⌊S/16⌋²]: 1,600 features at 84 px, and 64 at 28 px.
    """
    if image_format.size < 16:
        raise FewShotError(f"conv4 needs data.image_size of at least 16, but it is {image_format.size}.")
    blocks = [
        # Pooling commutes with ReLU, and doing it first quarters ReLU's work.
        nn.Sequential(nn.Conv2d(inputs, 64, 3, padding=1, bias=False), nn.BatchNorm2d(64), nn.MaxPool2d(2), nn.ReLU())
        for inputs in (image_format.channels, 64, 64, 64)
    ]
    return nn.Sequential(*blocks, nn.Flatten())


BACKBONES: dict[str, Callable[[ImageFormat], nn.Module]] = {"conv4": conv4}


def build_backbone(name: str, image_format: ImageFormat) -> nn.Module:
    """A freshly initialised network from pixels in [0, 1], [N, channels, S, S], to features [N, D]."""
    network = choose("backbone", name, BACKBONES)(image_format)
    for parameter in network.parameters():
        if parameter.ndim == 4:  # Convolutions and pooling run faster with channels last.
            parameter.data = parameter.data.to(memory_format=torch.channels_last)
    return nn.Sequential(nn.Identity() if image_format.ink else Standardise(), network)
