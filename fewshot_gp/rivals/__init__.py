"""The methods that ours are compared with, one file each. None imports Lightning, so `predict` need not either."""

from fewshot_gp.rivals.abml import ABML
from fewshot_gp.rivals.baseline_pp import BaselinePP
from fewshot_gp.rivals.bayesian_maml import BayesianMAML
from fewshot_gp.rivals.bayesian_maml_chaser import BayesianMAMLChaser
from fewshot_gp.rivals.clip_adapter import CLIPAdapter
from fewshot_gp.rivals.coop import CoOp
from fewshot_gp.rivals.dkt import DKT
from fewshot_gp.rivals.ens_cafo import EnsCaFo
from fewshot_gp.rivals.ens_lp import EnsLP
from fewshot_gp.rivals.ens_lp_zero_shot import EnsLPZeroShot
from fewshot_gp.rivals.episodic import EpisodicRival
from fewshot_gp.rivals.feature_transfer import FeatureTransfer
from fewshot_gp.rivals.frozen import FrozenRival
from fewshot_gp.rivals.gda import GDA
from fewshot_gp.rivals.linear_probe import LinearProbe
from fewshot_gp.rivals.ls_gibbs import LogisticSoftmaxGibbs
from fewshot_gp.rivals.maml import MAML
from fewshot_gp.rivals.matchingnet import MatchingNet
from fewshot_gp.rivals.ove_pg import OneVsEach
from fewshot_gp.rivals.protonet import ProtoNet
from fewshot_gp.rivals.relationnet import RelationNet
from fewshot_gp.rivals.tip_adapter import TipAdapter
from fewshot_gp.rivals.tip_adapter_f import TipAdapterF
from fewshot_gp.rivals.zero_shot import ZeroShot

RIVALS: list[type[FrozenRival] | type[EpisodicRival]] = [
    ZeroShot,
    LinearProbe,
    GDA,
    EnsLP,
    EnsLPZeroShot,
    EnsCaFo,
    TipAdapter,
    TipAdapterF,
    CLIPAdapter,
    CoOp,
    ProtoNet,
    MatchingNet,
    RelationNet,
    MAML,
    FeatureTransfer,
    BaselinePP,
    DKT,
    LogisticSoftmaxGibbs,
    OneVsEach,
    BayesianMAML,
    BayesianMAMLChaser,
    ABML,
]
