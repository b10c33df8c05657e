"""Taps, such as `layers:NAME`: further features that are read from inside an encoder's forward pass."""

import copy
import math
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool2d, layer_norm

from fewshot_gp.encoders.frozen import FrozenEncoder
from fewshot_gp.encoders.shortcuts import every_token
from fewshot_gp.errors import FewShotError
from fewshot_gp.gp.kernels import unit

_EARLY_DEPTHS = (1 / 6, 1 / 3)
_MIDDLE_DEPTHS = (1 / 2, 2 / 3, 5 / 6, 11 / 12)
_MEAN_WEIGHT = 0.7
_GRID = 7
FINAL_NORMS = ("layernorm", "norm", "ln_post", "post_layernorm", "fc_norm")
_PLACES_A_SIDE = 5
GRID_PLACES = _PLACES_A_SIDE**2


class Tap(NamedTuple):
    """A way to compute features from the activations inside a network.

    Attributes:
        modules: The modules to watch during a forward pass.
        read: Maps the first input and the output of each of the `modules` to D features of each of N images, [N, D].
        reads_last_block: Whether it needs the last block's patches, on which a network may otherwise save work.
    """

    modules: list[nn.Module]
    read: Callable[[list[tuple[Tensor, Tensor]]], Tensor]
    reads_last_block: bool = False


def image_tower(network: nn.Module) -> Any:
    """Return the image tower of a `network` with two towers, and any other network as it is."""
    return getattr(network, "visual", None) or getattr(network, "vision_model", network)


def transformer_blocks(tower: nn.Module) -> list[nn.Module]:
    """Return the attention blocks of an image `tower` in order, or none unless it has exactly one stack of them."""
    containers = [module for module in tower.modules() if isinstance(module, nn.ModuleList | nn.Sequential)]
    uniform = [container for container in containers if len({type(child) for child in container}) == 1]
    stacks = [container for container in uniform if _has_attention(container[0])]
    return list(stacks[0]) if len(stacks) == 1 else []


def _has_attention(block: nn.Module) -> bool:
    """Return whether a child of the block is attention, by its name or by its class, since libraries rename them."""
    names = [text.lower() for name, child in block.named_children() for text in (name, type(child).__name__)]
    return any(name.endswith(("attn", "attention")) for name in names)


def _layers(network: nn.Module) -> Tap:
    """Return the tap that describes textures by the statistics of a vision transformer's middle layers.

    With `z` a block's layer-normalised patch tokens, the features are `log std(z)` and `0.7 mean(z)` over the image,
    [images, 3 · width]. The first is averaged over the blocks at 1/2 and 2/3 of the depth, and again over those at 5/6
    and 11/12. The second is averaged over the first two. A network's output has learnt to ignore much of this.
    A ResNet gets `_resnet_layers` instead.
    """
    tower = image_tower(network)
    if hasattr(tower, "layer3") and hasattr(tower, "layer4"):
        return _resnet_layers(tower)
    return _statistics(network, _MIDDLE_DEPTHS, _all_patches)


def _resnet_layers(resnet: Any) -> Tap:
    """Return the tap that describes textures by the statistics of a ResNet's channels over the image.

    They are the mean and the standard deviation after the third stage, and the mean after the first block of the
    fourth. Each of the three has its square root taken, which evens out the channels, and is scaled to length 1.
    """

    def read(seen: list[tuple[Tensor, Tensor]]) -> Tensor:
        third, fourth = (output.float().flatten(2) for _, output in seen)
        parts = third.mean(2), third.std(2, correction=0), fourth.mean(2)
        return torch.cat([unit(part.clamp_min(0).sqrt()) for part in parts], 1)

    return Tap([resnet.layer3, resnet.layer4[0]], read)


def _centre(network: nn.Module) -> Tap:
    """Return the tap that is like `_layers`, but reads only the middle half of the image's width and height."""
    return _statistics(network, _MIDDLE_DEPTHS, _central_patches)


def _early(network: nn.Module) -> Tap:
    """Return the tap that is like `_layers`, but reads the blocks at 1/6 and 1/3 of the depth, [images, 2 · width]."""
    return _statistics(network, _EARLY_DEPTHS, _all_patches)


def _all_patches(tokens: Tensor) -> Tensor:
    return tokens[:, 1:]


def _central_patches(tokens: Tensor) -> Tensor:
    side = math.isqrt(tokens.shape[1])  # Any class token and registers come before the square of patches.
    middle = slice(side // 4, side - side // 4)
    return tokens[:, -side * side :].unflatten(1, (side, side))[:, middle, middle].flatten(1, 2)


def _statistics(network: nn.Module, depths: Sequence[float], patches: Callable[[Tensor], Tensor]) -> Tap:
    """Return a tap of the statistics that `_layers` describes.

    Args:
        network: A vision transformer.
        depths: Where the blocks to read lie, as shares of the network's depth. They are averaged in pairs.
        patches: Takes the tokens to describe out of all of a block's tokens, [images, tokens, width].
    """
    blocks = transformer_blocks(image_tower(network))
    if not blocks:
        raise FewShotError(
            "Middle layers are read from a vision transformer with one stack of blocks, which this network is not. "
            "For a ResNet, write layers:NAME, since centre:NAME and early:NAME do not apply to it."
        )

    def read(seen: list[tuple[Tensor, Tensor]]) -> Tensor:
        outputs = [output for _, output in seen]
        if len({output.shape for output in outputs}) > 1 or outputs[0].ndim != 3:
            raise FewShotError("Middle layers are read from a plain vision transformer, whose blocks give tokens.")
        tokens = [layer_norm(patches(output).float(), [int(output.shape[-1])]) for output in outputs]
        means = [z.mean(1) for z in tokens]
        log_stds = [
            (z.square().mean(1) - mean.square()).clamp_min(1e-8).log() / 2
            for z, mean in zip(tokens, means, strict=True)
        ]
        pairs = [first + second for first, second in zip(log_stds[::2], log_stds[1::2], strict=True)]
        return torch.cat([*pairs, _MEAN_WEIGHT * (means[0] + means[1])], 1) / 2

    # The last block is avoided, since it may skip work on all tokens but the first.
    block_numbers = [min(round(depth * len(blocks)), len(blocks) - 1) for depth in depths]
    return Tap([blocks[max(0, number - 1)] for number in block_numbers], read)


def _patches(network: nn.Module) -> Tap:
    """Return the tap that gives CLIP's embedding of each patch, in the space of its text embeddings.

    The patches are pooled to P places, at most 7 × 7, so the features are [images, P · width].
    """
    tower = image_tower(network)

    def of_a_resnet(grid: Tensor) -> Tensor:
        pool = tower.attnpool
        x = grid.flatten(2).mT
        x = torch.cat([x.mean(1, keepdim=True), x], 1) + pool.positional_embedding
        heads = (
            project(x).unflatten(-1, (pool.num_heads, -1)).transpose(1, 2)
            for project in (pool.q_proj, pool.k_proj, pool.v_proj)
        )
        return pool.c_proj(nn.functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))

    def of_a_transformer(x: Tensor) -> Tensor:
        block = tower.transformer.resblocks[-1]
        # Calling `forward` skips the hook that keeps only the class token.
        return tower.ln_post(x + block.ls_2(block.mlp.forward(block.ln_2(x)))) @ tower.proj

    def read(seen: list[tuple[Tensor, Tensor]]) -> Tensor:
        embed = of_a_resnet if hasattr(tower, "attnpool") else of_a_transformer
        first_input, _ = seen[0]
        tokens = embed(first_input)[:, 1:].float()
        side = math.isqrt(tokens.shape[1])
        return adaptive_avg_pool2d(tokens.mT.unflatten(2, (side, side)), min(side, _GRID)).flatten(2).mT.flatten(1)

    if hasattr(tower, "attnpool"):
        return Tap([tower.attnpool], read)
    if hasattr(tower, "ln_post") and getattr(tower, "attn_pool", None) is None:
        return Tap([tower.transformer.resblocks[-1].ln_2], read)
    raise FewShotError("Patches are read from open_clip's own ResNets and vision transformers, and this is neither.")


def _grid(network: nn.Module) -> Tap:
    """Return the tap that gives a vision transformer's last patch tokens, pooled to 5 × 5, [images, 25 · width]."""
    tower = image_tower(network)
    blocks = transformer_blocks(tower)
    if not blocks:
        raise FewShotError("A grid is read from a vision transformer with one stack of blocks, and this is none.")
    norms = [getattr(tower, name, None) for name in FINAL_NORMS]
    norm = next((module for module in norms if isinstance(module, nn.LayerNorm)), None)

    def read(seen: list[tuple[Tensor, Tensor]]) -> Tensor:
        _, tokens = seen[0]
        side = math.isqrt(tokens.shape[1])
        patches = tokens[:, -side * side :].float()
        patches = layer_norm(patches, [int(patches.shape[-1])]) if norm is None else norm(patches)
        # The pooling is a product, since ONNX has no adaptive pooling.
        return (torch.tensor(_pooling(side)).to(patches) @ patches).flatten(1)

    return Tap([blocks[-1]], read, reads_last_block=True)


def _pooling(side: int) -> np.ndarray:
    """Return the matrix [25, side²] that averages a square of patches over 5 × 5 windows, which may overlap."""
    windows = np.zeros((_PLACES_A_SIDE, side), np.float32)
    for place, window in enumerate(windows):
        window[place * side // _PLACES_A_SIDE : math.ceil((place + 1) * side / _PLACES_A_SIDE)] = 1
    windows /= windows.sum(1, keepdims=True)
    return np.kron(windows, windows)


MIDDLE_LAYER_TAPS = {"layers": _layers, "centre": _centre, "early": _early}
TAPS = MIDDLE_LAYER_TAPS | {"patches": _patches, "grid": _grid}


class Tapped:
    """An encoder and its taps, which share one forward pass for each batch.

    Whichever of them gets a batch first runs the network, and keeps the others' features until they ask for them.

    Args:
        base: The encoder to read from.

    Attributes:
        encoder: A copy of `base` with the same features, which takes part in the sharing.
    """

    def __init__(self, base: FrozenEncoder) -> None:
        self._base = base
        self._taps: dict[str, Tap] = {}
        self._lock = threading.Lock()
        # The last batch, its precision, and by kind of tap the features that have not been asked for yet.
        self._left: tuple[Tensor | None, Any, dict[str, Tensor]] = (None, None, {})
        self.encoder = self._reading("")

    def tap(self, kind: str) -> FrozenEncoder:
        """Add a tap, and return it as an encoder without a text tower.

        Args:
            kind: A key of `TAPS`.

        Raises:
            FewShotError: If the network does not have the layers that this kind reads.
        """
        self._taps[kind] = TAPS[kind](self._base.network)
        found = self._reading(kind)
        found.text_features = None
        found.tokenize = None
        found.identity = self._base.identity.of_tap(kind)
        return found

    def _reading(self, kind: str) -> FrozenEncoder:
        """Return a copy of the encoder that gives one tap's features, or its own if `kind` is empty."""
        found = copy.copy(self._base)
        found.identity = self._base.identity  # It is hashed once, for all copies.
        found.image_features = partial(self._features, kind)
        return found

    def _features(self, kind: str, pixels: Tensor) -> Tensor:
        device = pixels.device.type
        precision = device, torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
        with self._lock:
            last_pixels, last_precision, left = self._left
            is_ready = (
                last_pixels is not None
                and kind in left
                and last_precision == precision
                and (last_pixels is pixels or last_pixels.equal(pixels))
            )
            if not is_ready:
                left = self._run(pixels)
            found = left.pop(kind)
            self._left = (pixels if left else None, precision, left)
        return found

    def _run(self, pixels: Tensor) -> dict[str, Tensor]:
        """Run the network once, and return each tap's features by kind, with the encoder's own under the empty name."""
        seen: dict[nn.Module, tuple[Tensor, Tensor]] = {}

        def keep(module: nn.Module, args: tuple[Any, ...], keywords: dict[str, Any], output: Any) -> None:
            first_input = args[0] if args else next(iter(keywords.values()))
            seen[module] = first_input, output[0] if isinstance(output, tuple) else output

        with ExitStack() as hooks:
            for module in {module for tap in self._taps.values() for module in tap.modules}:
                hooks.enter_context(module.register_forward_hook(keep, with_kwargs=True))
            if any(tap.reads_last_block for tap in self._taps.values()):
                hooks.enter_context(every_token())
            own = self._base.image_features(pixels)
        return {"": own} | {kind: tap.read([seen[x] for x in tap.modules]) for kind, tap in self._taps.items()}
