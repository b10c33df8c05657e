"""`resnet50:FILE`, or any other of torchvision's ResNets, and `simclr:FILE`."""

import argparse
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn
from torchvision import models, transforms

from fewshot_gp.encoders.backbones import IMAGENET_MEAN, IMAGENET_STD
from fewshot_gp.encoders.frozen import FrozenEncoder, channels_last
from fewshot_gp.errors import FewShotError, brief, listing

# Where training scripts put the weights. For DINO's full checkpoints, the teacher is the published network.
_CONTAINERS = ("state_dict", "model", "teacher")
# Of MoCo's two networks, the one that was trained by gradient.
_PREFERRED = ("base_encoder.", "encoder_q.")
_LANDMARK = "layer1.0.conv1.weight"


def load(name: str) -> FrozenEncoder:
    """The pooled features of the ResNet in a file, from `ARCHITECTURE:FILE`."""
    kind, _, file = name.partition(":")
    architecture = "resnet50" if kind == "simclr" else kind
    path = Path(file).expanduser()
    if not path.is_file():
        raise FewShotError(f"There is no file {path}.")
    network = models.get_model(architecture)
    network.fc = nn.Identity()
    weights = _backbone_weights(_read(path))
    _require_match(network.state_dict(), weights, architecture)
    network.load_state_dict(weights)

    # SimCLR takes pixels in [0, 1] as they are.
    mean, std = ((0.0,) * 3, (1.0,) * 3) if kind == "simclr" else (IMAGENET_MEAN, IMAGENET_STD)
    resize = transforms.Resize(256, transforms.InterpolationMode.BICUBIC)
    steps = [resize, transforms.CenterCrop(224), transforms.ToTensor(), transforms.Normalize(mean, std)]
    settings = {"resize": 256, "interpolation": "bicubic", "crop": 224, "mean": mean, "std": std}
    return FrozenEncoder(network, transforms.Compose(steps), channels_last(network), settings)


def _read(path: Path) -> dict[str, Any]:
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        with torch.serialization.safe_globals([argparse.Namespace]):  # Training scripts save their arguments too.
            content = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # Unpickling a file of any other kind can raise almost any type.
        raise FewShotError(
            f"{path} is damaged, or holds more than tensors ({brief(error, 80)}). Save the network's state_dict alone."
        ) from error
    if not isinstance(content, dict):
        raise FewShotError(f"{path} does not hold a state_dict.")
    return next((content[key] for key in _CONTAINERS if isinstance(content.get(key), dict)), content)


def _backbone_weights(state: dict[str, Any]) -> dict[str, Tensor]:
    """The one ResNet's weights under torchvision's names, without its head."""
    prefixes = [str(key).removesuffix(_LANDMARK) for key in state if str(key).endswith(_LANDMARK)]
    prefixes = [prefix for prefix in prefixes if prefix.endswith(_PREFERRED)] or prefixes
    if not prefixes:
        raise FewShotError(f"Its keys are not those of a torchvision ResNet: {listing(list(state), 3)}.")
    if len(prefixes) > 1:
        raise FewShotError(f"It holds several ResNets, under {listing(prefixes)}. Save the one to use alone.")
    weights = {key.removeprefix(prefixes[0]): value for key, value in state.items() if key.startswith(prefixes[0])}
    return {key: value for key, value in weights.items() if not key.startswith("fc.")}


def _require_match(expected: dict[str, Tensor], found: dict[str, Tensor], architecture: str) -> None:
    problems = {
        # Older files lack batch norm's step counter, which no prediction uses.
        "lacks": [key for key in expected if key not in found and not key.endswith("num_batches_tracked")],
        "has the extra keys": [key for key in found if key not in expected],
        "has other shapes for": [key for key in found if key in expected and found[key].shape != expected[key].shape],
    }
    if described := [f"{problem} {listing(keys, 2)}" for problem, keys in problems.items() if keys]:
        raise FewShotError(f"The file does not match {architecture}: it {'; it '.join(described)}.")
