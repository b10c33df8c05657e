"""Less work for the same features. None changes a weight or a printed layer, so no hash changes."""

import copy
from typing import Any

from torch import Tensor, nn
from torch.nn.functional import silu

_QUICK_GELU = 1.702


def class_token_only(last_mlp: nn.Module) -> None:
    """Run a transformer's last MLP on the first token alone, for a network that reads no other after it.

    Its output [N, 1, D] is broadcast over the residual [N, tokens, D]. That spares a 12-layer network 5% of its work.
    """
    last_mlp.register_forward_pre_hook(lambda _, inputs: (inputs[0][:, :1],))


def quick_gelu_in_place(x: Tensor) -> Tensor:
    """`x · sigmoid(1.702 x)`, as `silu(1.702 x) / 1.702`. Its input is a block's largest tensor, and is not copied."""
    if x.requires_grad:
        return x * (_QUICK_GELU * x).sigmoid()
    return silu(x.mul_(_QUICK_GELU), inplace=True).div_(_QUICK_GELU)


def text_without_padding(clip: Any, tokens: Tensor) -> Tensor:
    """CLIP's embeddings [N, D] of `tokens` [N, 77], for a causal text tower that reads a sentence's last token.

    That token sees nothing after it, so the padding is cut off: most of a prompt's 77 places.
    """
    length = int(tokens.argmax(-1).max()) + 1
    short = copy.copy(clip)
    vars(short)["positional_embedding"] = clip.positional_embedding[:length]
    vars(short)["attn_mask"] = clip.attn_mask[:length, :length]
    return short.encode_text(tokens[:, :length])
