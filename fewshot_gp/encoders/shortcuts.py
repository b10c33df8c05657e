"""Less work for the same features. Neither changes a weight or a printed layer, so fingerprints stay."""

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
