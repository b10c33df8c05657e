"""Ens-LP†: from Miao et al., "Bayesian Exploration of Pre-trained Models for Low-shot Image Classification"."""

from dataclasses import dataclass, replace

from fewshot_gp.models.baselines.frozen.ens_lp import EnsLP, ProbeAverage

_SHARES = (0.05, 0.1, 0.25, 0.5, 0.75)


@dataclass
class EnsLPZeroShot(EnsLP):
    """Ens-LP with zero-shot CLIP in its average: as one more member, or with a share that is chosen.

    Args:
        inverse_penalties: The values of scikit-learn's C to choose from.
    """

    name, needs = "ens_lp_zero_shot", "scores"

    def variants(self, model: ProbeAverage) -> list[ProbeAverage]:
        return [replace(model, zero_shot_share=share) for share in (1 / (len(model.weights) + 1), *_SHARES)]
