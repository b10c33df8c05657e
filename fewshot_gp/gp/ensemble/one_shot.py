"""Hyper-parameters for one example a class, where nothing can be held out."""

import torch
from scipy.optimize import minimize_scalar
from torch import Tensor
from torch.nn.functional import cross_entropy

from fewshot_gp.gp.ensemble.model import Geometry, Hyperparameters
from fewshot_gp.gp.exact import condition
from fewshot_gp.gp.examples import Examples

_TWO_CLASS_GAP = 0.1
_SMALLEST_GAP = 1e-3
_SMALLEST_WEIGHT = 1e-3


def one_shot_rule(train: Examples, start: Hyperparameters) -> tuple[Hyperparameters, float]:
    """The hyper-parameters, and the temperature `T` of `p = softmax(f / T)`.

    Without a prior, `T = θ`, the mean leave-one-out gap between the two best wrong classes. With one, `ε` is its
    smoothed error rate on the training rows over that of guessing, and `s` its best inverse temperature there.
    Then `T = θ/ε`, `γ = sT`, and `σ²` grows by `γ²`: the better the prior, the less the examples count.
    """
    geometry = Geometry(train)
    own = geometry.among_training_rows()
    widths = [x.shape[1] for x in train.features.encoded]
    hyper = start._replace(weights=_encoder_weights(own.to_rows, widths), prior_scale=start.prior_scale * 0)

    if train.classes == 2:
        gap = _TWO_CLASS_GAP
    else:
        posterior = condition(own.kernel(hyper), geometry.targets - own.mean(hyper), hyper.noise)
        held_out = geometry.targets - posterior.weights / torch.cholesky_inverse(posterior.factor).diagonal()[:, None]
        best = held_out.masked_fill(geometry.targets > 0, -torch.inf).topk(2).values
        gap = max(float((best[:, 0] - best[:, 1]).mean()), _SMALLEST_GAP)
    if own.prior is None:
        return hyper, gap

    errors = int((own.prior.argmax(-1) != train.labels).sum())
    relative_error = min(1, (errors + 1) / (len(train.labels) + 2) / (1 - 1 / train.classes))
    temperature = gap / relative_error
    scale = _inverse_temperature(own.prior, train.labels) * temperature
    return hyper._replace(prior_scale=hyper.noise.new_tensor(scale), noise=hyper.noise + scale**2), temperature


def _encoder_weights(cosines: Tensor, widths: list[int]) -> Tensor:
    """`w_e ∝ 1 − 1/(D_e · variance of the off-diagonal cosines)`, from [E, N, N] to [E].

    Cosines of pure noise have variance `1/D`, so such an encoder is silenced.
    """
    off_diagonal = ~torch.eye(cosines.shape[-1], dtype=torch.bool, device=cosines.device)
    spread = cosines[:, off_diagonal].var(-1) * cosines.new_tensor(widths)
    weights = (1 - 1 / spread).clamp_min(_SMALLEST_WEIGHT)
    return weights / weights.sum()


def _inverse_temperature(prior: Tensor, labels: Tensor) -> float:
    """The `s ≥ 0` that minimises the summed cross-entropy of `sP`, plus `s² / (50 C)`."""
    classes = prior.shape[1]

    def loss(scale: float) -> float:
        return float(cross_entropy(scale * prior.double(), labels, reduction="sum")) + scale**2 / (50 * classes)

    # Beyond this bound the penalty alone exceeds the loss at s = 0.
    bound = (50 * classes * loss(0)) ** 0.5
    return float(minimize_scalar(loss, bounds=(0, bound), method="bounded").x)
