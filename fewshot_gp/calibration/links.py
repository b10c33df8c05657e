"""Link functions: each maps scores [..., C] to log probabilities [..., C], and keeps their order."""

import torch
from torch import Tensor
from torch.nn.functional import softplus


def log_softplus_link(scores: Tensor, power: Tensor | float, width: Tensor | float) -> Tensor:
    """`p ∝ softplus(f / width) ^ power`.

    A regression's mean is close to a probability where it is positive, and close to a logit where it is
    negative. This link is a power law on the first side and a softmax on the second.
    """
    x = scores / width
    # softplus underflows far below zero, where its logarithm is x itself.
    log_softplus = torch.where(x > -20, softplus(x.clamp_min(-20)).log(), x)
    return (power * log_softplus).log_softmax(-1)


def log_softmax_link(scores: Tensor, temperature: Tensor | float) -> Tensor:
    """`p = softmax(f / temperature)`."""
    return (scores / temperature).log_softmax(-1)
