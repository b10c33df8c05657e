"""Bayesian MAML with the chaser loss: Yoon et al., "Bayesian Model-Agnostic Meta-Learning" (2018)."""

import torch
from torch import Tensor

from fewshot_gp.models.baselines.episodic.bayesian_maml import BayesianMAML
from fewshot_gp.records import Tasks


class BayesianMAMLChaser(BayesianMAML):
    """The loss is `‖θ_S − θ_SQ‖²`: the adapted heads chase where they would go on to, given the queries' labels too."""

    name = "bayesian_maml_chaser"

    def loss(self, tasks: Tasks, query_labels: Tensor) -> Tensor:
        centre = tasks.support.mean(1, keepdim=True)
        chaser = self._move(self._start(len(centre), tasks.ways), tasks.support - centre, tasks.support_labels)
        with torch.no_grad():
            features, labels = tasks.joined(query_labels)
            leader = self._move(chaser, features - centre, labels)
        return (chaser - leader).square().sum((2, 3)).mean()
