"""ProtoNet: Snell, Swersky and Zemel, "Prototypical Networks for Few-shot Learning" (2017)."""

from torch import Tensor

from fewshot_gp.models.baselines.episodic.base import EpisodicBaseline, Keys
from fewshot_gp.records import Tasks


class ProtoNet(EpisodicBaseline[Keys]):
    """Scores are `−‖g(x) − p_c‖²`, where `p_c` is the mean of class `c`'s support features."""

    name, kind, capturable = "protonet", "prototypes", True

    def scores(self, tasks: Tasks) -> Tensor:
        prototypes, query_norms = tasks.class_means(), tasks.query.square().sum(-1, keepdim=True)
        return 2 * tasks.query @ prototypes.mT - prototypes.square().sum(-1)[:, None, :] - query_norms
