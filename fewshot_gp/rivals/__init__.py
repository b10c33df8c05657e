"""The methods that ours are compared with, one file each. None imports Lightning, so `predict` need not either."""

from fewshot_gp.rivals.clip_adapter import CLIPAdapter
from fewshot_gp.rivals.coop import CoOp
from fewshot_gp.rivals.ens_cafo import EnsCaFo
from fewshot_gp.rivals.ens_lp import EnsLP
from fewshot_gp.rivals.ens_lp_zero_shot import EnsLPZeroShot
from fewshot_gp.rivals.frozen import FrozenRival
from fewshot_gp.rivals.gda import GDA
from fewshot_gp.rivals.linear_probe import LinearProbe
from fewshot_gp.rivals.tip_adapter import TipAdapter
from fewshot_gp.rivals.tip_adapter_f import TipAdapterF
from fewshot_gp.rivals.zero_shot import ZeroShot

RIVALS: list[type[FrozenRival]] = [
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
]
