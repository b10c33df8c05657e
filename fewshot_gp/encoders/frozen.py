"""What every frozen encoder offers."""

import functools
import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from fewshot_gp.files import value_digest


def channels_last(forward: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """`forward`, given its pixels in the memory layout that convolutions run fastest on."""
    return lambda pixels: forward(pixels.contiguous(memory_format=torch.channels_last))


@dataclass
class FrozenEncoder:
    """A pre-trained network with its preprocessing.

    Attributes:
        network: Holds every weight that the features depend on.
        preprocess: An RGB image to the network's input, [3, H, W].
        image_features: A batch [N, 3, H, W] to features [N, D].
        settings: Whatever else decides the features, the preprocessing above all, as JSON values.
        text_features: N sentences to embeddings [N, D] in the images' space; None without a text tower.
        tokenize: N sentences to that tower's tokens, [N, its length].
    """

    network: nn.Module
    preprocess: Callable[[Image.Image], Tensor]
    image_features: Callable[[Tensor], Tensor]
    settings: dict[str, Any]
    text_features: Callable[[Sequence[str]], Tensor] | None = None
    tokenize: Callable[[Sequence[str]], Tensor] | None = None

    def __post_init__(self) -> None:
        self.network.eval().requires_grad_(False)

    @functools.cached_property
    def weights_digest(self) -> str:
        """The SHA-256 of all weights and buffers, whichever file they came from."""
        digest = hashlib.sha256()
        for key, tensor in sorted(self.network.state_dict().items()):
            digest.update(f"{key}{tuple(tensor.shape)}".encode())
            digest.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        return digest.hexdigest()

    @property
    def fingerprint(self) -> str:
        """Equal for two encoders only if they give the same features."""
        # The printed layers tell apart networks that share weights but not, say, their activation.
        return value_digest([self.weights_digest, repr(self.network), self.settings])
