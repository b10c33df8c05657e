"""Reading a vision transformer's patch tokens over a whole image, at any resolution.

In shapes, B counts images, L the blocks that are read, and D features. The patches form a grid of h × w.
"""

import math
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from fewshot_gp.encoders.frozen import FrozenEncoder
from fewshot_gp.encoders.shortcuts import every_token
from fewshot_gp.encoders.taps import FINAL_NORMS, image_tower, transformer_blocks
from fewshot_gp.errors import FewShotError

# The cost of attention grows with the square of the number of patches, so a longer side is cut into tiles.
_MOST_PATCHES_ALONG_A_TILE = 56


class Look(NamedTuple):
    """One pass of the network over an image.

    Attributes:
        scale: The side of a square with the resized image's area, divided by the side of the network's usual input.
        depths: Where the blocks to read lie, as shares of the network's depth.
        with_output: Whether the network's own output is wanted too. Otherwise it stops after the deepest block.
    """

    scale: float
    depths: tuple[float, ...]
    with_output: bool = False


class Tokens(NamedTuple):
    """What one `Look` finds in B images.

    Attributes:
        patches: The blocks' patch tokens after the network's final normalisation, [B, L, h, w, D].
        output: The network's own features, averaged over any tiles, [B, features]. None unless they were asked for.
    """

    patches: Tensor
    output: Tensor | None


class Tiling(NamedTuple):
    """How a resized image is cut up for the network. Each pair is for the height and the width.

    Attributes:
        counts: The numbers of tiles.
        tile: A tile's sides in pixels.
    """

    counts: tuple[int, int]
    tile: tuple[int, int]

    @property
    def size(self) -> tuple[int, int]:
        """The height and the width that the image is resized to."""
        return self.counts[0] * self.tile[0], self.counts[1] * self.tile[1]


class _ReadEnough(Exception):
    """Ends a forward pass after the last block that is read."""


class PatchReader:
    """Resizes images to one shape without cropping them, and reads their patch tokens.

    DINOv2 takes an image of any size. Any other network sees it in tiles of its usual size.

    Args:
        name: The encoder's name, for messages.
        encoder: A vision transformer.
        looks: The passes to make over each image.
        aspect: The width of the resized images divided by their height.

    Attributes:
        tilings: The `Tiling` of each look.
        black: The network's input for a black pixel, [3, 1, 1].
        white: The same for a white one.
    """

    def __init__(self, name: str, encoder: FrozenEncoder, looks: Sequence[Look], aspect: float) -> None:
        self.encoder = encoder
        self.looks = looks
        tower = image_tower(encoder.network)
        self._blocks = transformer_blocks(tower)
        norms = [norm for key in FINAL_NORMS if isinstance(norm := getattr(tower, key, None), nn.LayerNorm)]
        if not self._blocks or not norms or encoder.side is None:
            raise FewShotError(
                f"Defects are found in the patches of a plain vision transformer, which {name} is not. "
                "Use one such as hf:facebook/dinov2-small."
            )
        self._norm = norms[0]
        config = getattr(tower, "config", None)
        self._patch = config.patch_size if config is not None and config.model_type.startswith("dinov2") else None
        self.tilings = [self._tiling(encoder.side, look.scale, aspect) for look in looks]
        self.black, self.white = (
            encoder.preprocess(Image.new("RGB", (64, 64), colour))[:, :1, :1] for colour in ("black", "white")
        )

    def prepare(self, image: Image.Image) -> list[Tensor]:
        """Return an RGB `image` as the network's input for each look, [3, height, width]."""
        resized = (image.resize(tiling.size[::-1], Image.Resampling.BICUBIC) for tiling in self.tilings)
        # torchvision could do this, but importing it would slow the start of every prediction.
        values = (torch.from_numpy(np.array(picture)).permute(2, 0, 1).contiguous() / 255 for picture in resized)
        return [torch.addcmul(self.black, x, self.white - self.black) for x in values]

    def read(self, inputs: Sequence[Tensor]) -> list[Tokens]:
        """Return the `Tokens` of each look, given its `inputs` from `prepare`, stacked as [B, 3, height, width]."""
        return [self._read(*parts) for parts in zip(self.looks, self.tilings, inputs, strict=True)]

    def _tiling(self, usual_side: int, scale: float, aspect: float) -> Tiling:
        counts = []
        sides = []
        for wanted in (usual_side * scale / math.sqrt(aspect), usual_side * scale * math.sqrt(aspect)):
            if self._patch is None:
                counts.append(max(1, round(wanted / usual_side)))
                sides.append(usual_side)
            else:
                patches = max(1, round(wanted / self._patch))
                counts.append(math.ceil(patches / _MOST_PATCHES_ALONG_A_TILE))
                sides.append(self._patch * round(patches / counts[-1]))
        return Tiling((counts[0], counts[1]), (sides[0], sides[1]))

    def _read(self, look: Look, tiling: Tiling, pixels: Tensor) -> Tokens:
        (down, across), (height, width) = tiling
        tiles = pixels.reshape(-1, 3, down, height, across, width).permute(0, 2, 4, 1, 3, 5).flatten(0, 2)
        tokens, output = self._run(look, tiles)
        if self._patch is None:
            rows = columns = math.isqrt(tokens.shape[2])
        else:
            rows, columns = height // self._patch, width // self._patch
        patches = self._norm(tokens[:, :, -rows * columns :].float())  # Any class token and registers come first.
        patches = patches.reshape(len(pixels), down, across, len(look.depths), rows, columns, -1)
        patches = patches.permute(0, 3, 1, 4, 2, 5, 6).flatten(4, 5).flatten(2, 3)
        return Tokens(patches, None if output is None else output.float().unflatten(0, (len(pixels), -1)).mean(1))

    def _run(self, look: Look, tiles: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the blocks' tokens [tiles, L, tokens, D], and the network's output if the look wants it."""
        numbers = [max(1, round(depth * len(self._blocks))) - 1 for depth in look.depths]
        seen: dict[nn.Module, Tensor] = {}

        def keep(block: nn.Module, inputs: Any, result: Any) -> None:
            seen[block] = result[0] if isinstance(result, tuple) else result
            # torch's exporter cannot trace the early end, but leaves out the unused blocks by itself.
            if block is self._blocks[max(numbers)] and not look.with_output and not torch.compiler.is_compiling():
                raise _ReadEnough

        output = None
        with ExitStack() as stack, suppress(_ReadEnough):
            for number in set(numbers):
                stack.enter_context(self._blocks[number].register_forward_hook(keep))
            if len(self._blocks) - 1 in numbers:
                stack.enter_context(every_token())
            output = self.encoder.image_features(tiles)
        return torch.stack([seen[self._blocks[number]] for number in numbers], 1), output
