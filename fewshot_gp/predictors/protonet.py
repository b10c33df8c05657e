"""The nearest class mean."""

from torch import Tensor

from fewshot_gp.predictors.episodic import EpisodicPredictor, Tasks


class PrototypePredictor(EpisodicPredictor):
    """Scores are `−‖g(x) − p_c‖²`, where `p_c` is the mean of class `c`'s support features."""

    kind = "prototypes"

    def scores(self, tasks: Tasks) -> Tensor:
        members = tasks.support_targets()
        prototypes = members @ tasks.support / members.sum(-1, keepdim=True)
        query_norms = tasks.query.square().sum(-1, keepdim=True)
        return 2 * tasks.query @ prototypes.mT - prototypes.square().sum(-1)[:, None, :] - query_norms
