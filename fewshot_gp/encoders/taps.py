"""`layers:NAME` and `patches:NAME`: further features that are read off another encoder's forward pass."""

import copy
import math
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool2d, layer_norm

from fewshot_gp.encoders.frozen import FrozenEncoder
from fewshot_gp.errors import FewShotError

_DEPTHS = (1 / 2, 2 / 3, 5 / 6, 11 / 12)
_MEAN_WEIGHT, _GRID = 0.7, 7


class Tap(NamedTuple):
    """`read` takes the first input and the output of each of the `modules`, and gives features [N, D]."""

    modules: list[nn.Module]
    read: Callable[[list[tuple[Tensor, Tensor]]], Tensor]


def image_tower(network: nn.Module) -> Any:
    return getattr(network, "visual", None) or getattr(network, "vision_model", network)


def transformer_blocks(tower: nn.Module) -> list[nn.Module]:
    """Empty, unless it is one stack of blocks with attention."""
    lists = [x for x in tower.modules() if isinstance(x, nn.ModuleList | nn.Sequential) and len({*map(type, x)}) == 1]
    stacks = [x for x in lists if _has_attention(x[0])]
    return list(stacks[0]) if len(stacks) == 1 else []


def _has_attention(block: nn.Module) -> bool:
    """Go by the children's classes as well as by their names, since libraries rename them."""
    names = [text.lower() for name, child in block.named_children() for text in (name, type(child).__name__)]
    return any(name.endswith(("attn", "attention")) for name in names)


def _layers(network: nn.Module) -> Tap:
    """With `z` a block's layer-normalised tokens: `log std(z)` and `0.7 mean(z)` over the image, [N, 3 D].

    The first is averaged over the blocks at 1/2 and 2/3 of the depth, and again over those at 5/6 and 11/12. The second
    is averaged over the first two. They describe textures, much of which a network's output has learnt to ignore.
    """
    if not (blocks := transformer_blocks(image_tower(network))):
        raise FewShotError("Middle layers are read from a vision transformer with one stack of blocks, unlike this.")

    def read(seen: list[tuple[Tensor, Tensor]]) -> Tensor:
        if len({x.shape for _, x in seen}) > 1 or seen[0][1].ndim != 3:
            raise FewShotError("Middle layers are read from a plain vision transformer, whose blocks give tokens.")
        tokens = [layer_norm(x[:, 1:].float(), [int(x.shape[-1])]) for _, x in seen]
        means = [z.mean(1) for z in tokens]
        spreads = [
            (z.square().mean(1) - m.square()).clamp_min(1e-8).log() / 2 for z, m in zip(tokens, means, strict=True)
        ]
        return torch.cat([sum(spreads[:2]), sum(spreads[2:]), _MEAN_WEIGHT * sum(means[:2])], 1) / 2  # type: ignore[list-item]

    # The last block may skip work on all tokens but the first.
    return Tap([blocks[max(0, min(round(depth * len(blocks)), len(blocks) - 1) - 1)] for depth in _DEPTHS], read)


def _patches(network: nn.Module) -> Tap:
    """What CLIP's last layers make of each patch, in the space of its texts, on at most 7 × 7 places: [N, P · D]."""
    tower = image_tower(network)

    def of_a_resnet(grid: Tensor) -> Tensor:
        pool, x = tower.attnpool, grid.flatten(2).mT
        x = torch.cat([x.mean(1, keepdim=True), x], 1) + pool.positional_embedding
        heads = (
            f(x).unflatten(-1, (pool.num_heads, -1)).transpose(1, 2) for f in (pool.q_proj, pool.k_proj, pool.v_proj)
        )
        return pool.c_proj(nn.functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))

    def of_a_transformer(x: Tensor) -> Tensor:
        block = tower.transformer.resblocks[-1]
        return tower.ln_post(x + block.ls_2(block.mlp.forward(block.ln_2(x)))) @ tower.proj  # Past the MLP's shortcut.

    def read(seen: list[tuple[Tensor, Tensor]]) -> Tensor:
        tokens = (of_a_resnet if hasattr(tower, "attnpool") else of_a_transformer)(seen[0][0])[:, 1:].float()
        side = math.isqrt(tokens.shape[1])
        return adaptive_avg_pool2d(tokens.mT.unflatten(2, (side, side)), min(side, _GRID)).flatten(2).mT.flatten(1)

    if hasattr(tower, "attnpool"):
        return Tap([tower.attnpool], read)
    if hasattr(tower, "ln_post") and getattr(tower, "attn_pool", None) is None:
        return Tap([tower.transformer.resblocks[-1].ln_2], read)
    raise FewShotError("Patches are read from open_clip's own ResNets and vision transformers, and this is neither.")


TAPS = {"layers": _layers, "patches": _patches}


class Tapped:
    """An encoder and its taps. Whichever meets a batch first runs the network, and leaves the others their features.

    Attributes:
        encoder: The one that was given, with the same features.
    """

    def __init__(self, base: FrozenEncoder) -> None:
        self._base, self._taps, self._lock = base, dict[str, Tap](), threading.Lock()
        self._left: tuple[Tensor | None, Any, dict[str, Tensor]] = None, None, {}
        self.encoder = self._reading("")

    def tap(self, kind: str) -> FrozenEncoder:
        self._taps[kind], found = TAPS[kind](self._base.network), self._reading(kind)
        found.text_features = found.tokenize = None
        found.identity = self._base.identity.of_tap(kind)
        return found

    def _reading(self, kind: str) -> FrozenEncoder:
        found = copy.copy(self._base)
        found.identity = self._base.identity  # It is hashed once, for all copies.
        found.image_features = partial(self._features, kind)
        return found

    def _features(self, kind: str, pixels: Tensor) -> Tensor:
        device = pixels.device.type
        precision = device, torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
        with self._lock:
            last, then, left = self._left
            if last is None or kind not in left or then != precision or not (last is pixels or last.equal(pixels)):
                left = self._run(pixels)
            found = left.pop(kind)
            self._left = pixels if left else None, precision, left
        return found

    def _run(self, pixels: Tensor) -> dict[str, Tensor]:
        seen: dict[nn.Module, tuple[Tensor, Tensor]] = {}

        def keep(module: nn.Module, args: tuple[Any, ...], keywords: dict[str, Any], output: Any) -> None:
            first_input = args[0] if args else next(iter(keywords.values()))
            seen[module] = first_input, output[0] if isinstance(output, tuple) else output

        with ExitStack() as hooks:
            for module in {module for tap in self._taps.values() for module in tap.modules}:
                hooks.enter_context(module.register_forward_hook(keep, with_kwargs=True))
            own = self._base.image_features(pixels)
        return {"": own} | {kind: tap.read([seen[x] for x in tap.modules]) for kind, tap in self._taps.items()}
