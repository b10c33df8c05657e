"""Optimisations that give an encoder's features with less work.

None of them changes a weight or a printed layer, so the encoder's hashes stay the same.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention, silu
from torch.overrides import TorchFunctionMode
from typing_extensions import override

from fewshot_gp._util.private_apis import cpu_has_matrix_units

_QUICK_GELU = 1.702
_needs_every_token = ContextVar("needs_every_token", default=False)


def class_token_only(last_mlp: nn.Module) -> None:
    """Make a transformer's last MLP run on the class token alone, which spares a 12-layer network 5% of its work.

    The MLP's output [images, 1, width] is broadcast over the residual [images, tokens, width].

    Args:
        last_mlp: The MLP of the last block. The network must read no other token than the first after it.
    """
    last_mlp.register_forward_pre_hook(lambda _, inputs: inputs if _needs_every_token.get() else (inputs[0][:, :1],))


@contextmanager
def every_token() -> Iterator[None]:
    """Turn `class_token_only` off in this thread, for a caller that reads the last block's patches."""
    before = _needs_every_token.set(True)
    try:
        yield
    finally:
        _needs_every_token.reset(before)


class AttentionByProducts(TorchFunctionMode):
    """A context in which attention in bfloat16 on a CPU is computed by plain matrix products, one image at a time.

    torch's fused kernel has no fast path for a CPU without AMX, where this is more than twice as fast. It rounds
    differently, so it is not used for the features that saved models and caches already hold.
    """

    @override
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = kwargs or {}
        if function is not scaled_dot_product_attention or not _suits_products(args, options):
            return function(*args, **options)
        scale = options.get("scale") or args[0].shape[-1] ** -0.5
        outputs = []
        for queries, keys, values in zip(*args, strict=True):
            # Softmax ignores the keys' mean. Without it the logits are smaller, and lose less to rounding.
            logits = (scale * queries) @ (keys - keys.mean(-2, keepdim=True)).mT
            outputs.append(logits.softmax(-1) @ values)
        return torch.stack(outputs)


def _suits_products(args: Any, options: dict[str, Any]) -> bool:
    """Return whether a call of attention is unmasked, and in bfloat16 on a CPU without AMX."""
    is_plain = options.get("attn_mask") is None and not any(map(options.get, ("dropout_p", "is_causal", "enable_gqa")))
    is_bfloat16 = len(args) == 3 and all(x.is_cpu and x.dtype == torch.bfloat16 and x.ndim == 4 for x in args)
    return is_plain and is_bfloat16 and not cpu_has_matrix_units()


def quick_gelu_in_place(x: Tensor) -> Tensor:
    """Return QuickGELU, `x · sigmoid(1.702 x)`, without copying the input.

    Args:
        x: A tensor of any shape. It is overwritten unless it requires gradients.
    """
    if x.requires_grad:
        return x * (_QUICK_GELU * x).sigmoid()
    return silu(x.mul_(_QUICK_GELU), inplace=True).div_(_QUICK_GELU)


def text_without_padding(clip: Any, tokens: Tensor) -> Tensor:
    """Embed sentences with CLIP's text tower, skipping the padding that fills most of a prompt's 77 places.

    Args:
        clip: An open_clip model whose text tower is causal and reads a sentence's last token. That token sees nothing
            after it, so the padding cannot matter.
        tokens: The tokens of N sentences, [N, 77].

    Returns:
        The embeddings, [N, D] for D features.
    """
    length = int(tokens.argmax(-1).max()) + 1
    short = copy.copy(clip)
    vars(short)["positional_embedding"] = clip.positional_embedding[:length]
    vars(short)["attn_mask"] = clip.attn_mask[:length, :length]
    return short.encode_text(tokens[:, :length])
