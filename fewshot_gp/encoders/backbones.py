"""The networks that episodic methods train: a whole network on pixels, or a head on a frozen encoder's features."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from typing_extensions import override

from fewshot_gp._util.discovery import REMEDY, find, knows
from fewshot_gp.encoders.registry import parse_name
from fewshot_gp.errors import FewShotError, brief, suggestion
from fewshot_gp.gp.linear_algebra import NO_SCATTER, class_means
from fewshot_gp.images.reading import ImageFormat

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
_HEAD_RIDGE = 3.0


@dataclass(frozen=True)
class FeatureFormat:
    """The input format of a backbone that reads a frozen encoder's features in place of pixels.

    Attributes:
        width: The number of features of one image.
    """

    width: int


InputFormat = ImageFormat | FeatureFormat


class Standardise(nn.Module):
    """A layer that standardises each channel of RGB pixels in [0, 1], [N, 3, H, W] for N images.

    Args:
        mean: The value to subtract from each channel. By default, ImageNet's.
        std: The value to divide each channel by. By default, ImageNet's.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float] = IMAGENET_MEAN, std: Sequence[float] = IMAGENET_STD) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean)[:, None, None], persistent=False)
        self.register_buffer("std", torch.tensor(std)[:, None, None], persistent=False)

    @override
    def forward(self, pixels: Tensor) -> Tensor:
        return (pixels - self.mean) / self.std


class Head(nn.Module):
    """A trainable linear layer on a frozen encoder's features, from [N, D] to [N, D] for N images.

    It computes `z + W z` from the whitened features `z = (x − μ) A`. `start_from` sets `μ` and `A`. Training changes
    only `W`, which starts at zero.

    Args:
        width: The number of features, D.
    """

    centre: Tensor
    whitening: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(width, width))
        self.register_buffer("centre", torch.zeros(width))
        self.register_buffer("whitening", torch.eye(width))

    def start_from(self, features: Tensor, labels: Tensor) -> None:
        """Fit the centre `μ` and the whitening matrix `A` to the training set.

        `A ∝ (S / s + 3 I)^(−1/2)`, where `S` is the within-class scatter and `s` its mean eigenvalue. This damps the
        directions in which one class's images differ, which mostly carries over to new classes. `A` is scaled so that
        the whitened features have a mean square of 1.

        Args:
            features: The features of N training images, [N, D].
            labels: Their class indices, [N].
        """
        centre = features.mean(0)
        within = features - class_means(features, labels, int(labels.max()) + 1)[labels]
        values, vectors = torch.linalg.eigh((within.mT @ within).double())
        relative = values.clamp_min(0) / values.mean().clamp_min(NO_SCATTER)
        whitening = ((vectors * (relative + _HEAD_RIDGE).rsqrt()) @ vectors.mT).to(features.dtype)
        self.centre.copy_(centre)
        mean_square = ((features - centre) @ whitening).square().mean()
        self.whitening.copy_(whitening * mean_square.clamp_min(NO_SCATTER).rsqrt())

    @override
    def forward(self, features: Tensor) -> Tensor:
        whitened = (features - self.centre) @ self.whitening
        return whitened + whitened @ self.weight.mT


def conv(channels: int, blocks: int) -> nn.Module:
    """Build the usual few-shot convolutional network, such as Conv-4.

    Each block is a 3×3 convolution with 64 channels, batch norm and ReLU. The first four also pool 2×2.

    Args:
        channels: The number of channels of an input image.
        blocks: The number of blocks.

    Returns:
        A network from N images of side S, [N, channels, S, S], to features [N, 64 · ⌊S/16⌋²]. That is 1,600 features at
        84 px, and 64 at 28 px.
    """
    layers = [
        nn.Sequential(
            nn.Conv2d(64 if block else channels, 64, 3, padding=1, bias=False),
            nn.BatchNorm2d(64),
            nn.MaxPool2d(2) if block < 4 else nn.Identity(),  # It commutes with ReLU, and quarters ReLU's work.
            nn.ReLU(),
        )
        for block in range(blocks)
    ]
    return nn.Sequential(*layers, nn.Flatten())


def resnet10(channels: int) -> nn.Module:
    """Build a ResNet with one basic block in each stage.

    Args:
        channels: The number of channels of an input image, at most 3.

    Returns:
        A network from N images of side S, [N, channels, S, S], to features [N, 512].
    """
    from torchvision.models.resnet import BasicBlock, ResNet

    network = ResNet(BasicBlock, [1, 1, 1, 1])
    network.conv1.in_channels = channels
    network.conv1.weight = nn.Parameter(network.conv1.weight.detach()[:, :channels].clone())
    network.fc = nn.Identity()
    return network


BACKBONES: dict[str, Callable[[int], nn.Module]] = {
    "conv4": lambda channels: conv(channels, 4),
    "conv6": lambda channels: conv(channels, 6),
    "resnet10": resnet10,
}


def frozen_encoder(backbone: str) -> str | None:
    """Return the name of the frozen encoder that a backbone uses, or None if the whole network is trained.

    Args:
        backbone: The value of `--backbone`, such as `conv4`, `clip_vit_b16` or `frozen:timm:resnet18.a1_in1k`.

    Raises:
        FewShotError: If it names neither a network nor an encoder.
    """
    if is_timm(backbone) or knows(backbone, BACKBONES):
        return None
    encoder = backbone.removeprefix("frozen:")
    try:
        parse_name(encoder)
    except FewShotError as error:
        raise FewShotError(
            f"Unknown backbone '{backbone}'.{suggestion(backbone, BACKBONES)} Write {', '.join(BACKBONES)} or "
            "timm:NAME to train a network, or a frozen encoder such as hf:facebook/dinov2-small, clip_vit_b16 or "
            f"frozen:timm:resnet18.a1_in1k. {REMEDY}"
        ) from error
    return encoder


def require_trained_network(key: str, backbone: str) -> None:
    """Refuse the setting `model.<key>` if `backbone` is a frozen encoder, to which it does not apply."""
    if frozen_encoder(backbone):
        raise FewShotError(
            f"model.{key} is for a network that is trained, but {backbone} is a frozen encoder. Remove it."
        )


def is_timm(backbone: str) -> bool:
    """Return whether the name `backbone` stands for a timm network to train, as `timm:resnet18` does."""
    return backbone.startswith("timm:")


def is_pretrained(backbone: str) -> bool:
    """Return whether the name `backbone` has a timm tag for its initial weights, as `timm:resnet18.a1_in1k` does."""
    return is_timm(backbone) and "." in backbone


def build_backbone(name: str, inputs: InputFormat, fetch_weights: bool = False) -> tuple[nn.Module, int]:
    """Build the network that an episodic method trains.

    Args:
        name: A key of `BACKBONES`, a plugin's backbone, or `timm:NAME`.
        inputs: The format of the network's input. For a `FeatureFormat`, the network is a `Head` whatever the name.
        fetch_weights: Whether to load the pre-trained weights that a timm tag names. Otherwise they are random.

    Returns:
        The network, and its number of output features D. It maps N images, as pixels in [0, 1] [N, channels, size,
        size] or as features, to [N, D].

    Raises:
        FewShotError: If the name is unknown, or the network cannot take images of that size.
    """
    if isinstance(inputs, FeatureFormat):
        return Head(inputs.width), inputs.width
    if is_timm(name):
        standardise, network = _from_timm(name, inputs, fetch_weights and is_pretrained(name))
    else:
        standardise = Standardise()
        network = find("backbone", name, BACKBONES)(inputs.channels)
    for parameter in network.parameters():
        if parameter.ndim == 4:  # Convolutions and pooling run faster with channels last.
            parameter.data = parameter.data.to(memory_format=torch.channels_last)
    backbone = nn.Sequential(nn.Identity() if inputs.ink else standardise, network)
    try:
        with torch.no_grad():
            width = backbone.eval()(torch.zeros(1, inputs.channels, inputs.size, inputs.size)).shape[1]
    except (RuntimeError, AssertionError) as error:
        raise FewShotError(
            f"{name} cannot take images of {inputs.size} px ({brief(error)}). Raise --data.image_size."
        ) from error
    return backbone.train(), width


def _from_timm(name: str, inputs: ImageFormat, pretrained: bool) -> tuple[nn.Module, nn.Module]:
    """Return a timm model's input normalisation, and the model without its classifier."""
    import timm  # It takes seconds.

    model = name.removeprefix("timm:")
    if ":" in model:
        raise FewShotError(
            f"A trained timm backbone is named by its architecture, as in timm:resnet18, since a saved model must "
            f"not depend on a folder or a repository. To use these weights as they are, write frozen:{name}."
        )
    if not timm.is_model(model):
        raise FewShotError(f"timm has no model '{model}'.{suggestion(model, timm.list_models())}")
    try:
        config = timm.get_pretrained_cfg(model) or timm.models.PretrainedCfg()
        size = {"img_size": inputs.size} if config.fixed_input_size else {}
        network = timm.create_model(model, pretrained=pretrained, num_classes=0, in_chans=inputs.channels, **size)
    except Exception as error:  # timm raises many types for a bad tag, a bad size or no network.
        raise FewShotError(
            f"Cannot build the backbone {name} for images of {inputs.size} px: {brief(error)}"
        ) from error
    return Standardise(config.mean, config.std), network
