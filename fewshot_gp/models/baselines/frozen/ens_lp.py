"""Ens-LP: from Miao et al., "Bayesian Exploration of Pre-trained Models for Low-shot Image Classification"."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fewshot_gp.gp.kernels import unit
from fewshot_gp.models.baselines.frozen.base import FrozenBaseline, Problem, zero_shot_logits
from fewshot_gp.models.baselines.frozen.linear_probe import fit_probe
from fewshot_gp.models.baselines.frozen.scores import ScorePredictor
from fewshot_gp.records import Features


@dataclass
class ProbeAverage(ScorePredictor):
    """`log((1 − s) · mean_e softmax(x_e W_e + b_e) + s · softmax(zero-shot logits))`, with `W_e` [D_e, C]."""

    kind = "probe_average"

    weights: list[Tensor]
    biases: list[Tensor]
    zero_shot_share: float = 0.0

    def scores(self, features: Features) -> Tensor:
        share, probes = self.zero_shot_share, zip(features.encoded, self.weights, self.biases, strict=True)
        terms = [(unit(x) @ w + b).log_softmax(-1) + math.log((1 - share) / len(self.weights)) for x, w, b in probes]
        if share:
            terms.append(zero_shot_logits(features).log_softmax(-1) + math.log(share))
        return torch.stack(terms).logsumexp(0)


@dataclass
class EnsLP(FrozenBaseline[ProbeAverage]):
    """The mean of the probabilities of one linear probe an encoder.

    Args:
        inverse_penalties: The values of scikit-learn's C to choose from.
    """

    name = "ens_lp"

    inverse_penalties: tuple[float, ...] = (100.0, 10.0, 1000.0, 10000.0)

    def settings(self) -> Sequence[float]:
        return self.inverse_penalties

    def start(self, problem: Problem, setting: float) -> ProbeAverage:
        train = problem.train
        probes = [fit_probe(train._replace(features=Features((x,))), setting) for x in train.features.encoded]
        return ProbeAverage([probe.weight for probe in probes], [probe.bias for probe in probes])
