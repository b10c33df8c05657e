"""The GP ensemble: Miao et al., "Bayesian Exploration of Pre-trained Models for Low-shot Image Classification"."""

from fewshot_gp.errors import require_at_least
from fewshot_gp.gp.examples import Examples
from fewshot_gp.methods.frozen import FrozenFeatureMethod
from fewshot_gp.predictors.ensemble_tuner import EnsembleTuner


class GPEnsemble(FrozenFeatureMethod):
    """Exact GP regression with one kernel an encoder, and the zero-shot classifier in the prior mean.

    Args:
        steps: The most L-BFGS iterations. Tuning stops sooner once it has converged.
    """

    name = "gp_ensemble"

    def __init__(self, steps: int = 30) -> None:
        super().__init__()
        require_at_least(1, "model", steps=steps)
        self.steps = steps

    def build_tuner(self, train: Examples) -> EnsembleTuner:
        return EnsembleTuner(train, self.steps)
