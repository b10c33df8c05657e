"""The LightningModules: our two methods, and one for each baseline. A config's `method` key is a name in `METHODS`."""

from fewshot_gp.methods.base import Method
from fewshot_gp.methods.baselines import method_of
from fewshot_gp.methods.cdkt import CDKT
from fewshot_gp.methods.gp_ensemble import GPEnsemble
from fewshot_gp.models.baselines import BASELINES

_ALL: list[type[Method]] = [GPEnsemble, CDKT, *map(method_of, BASELINES)]
METHODS = {method.name: method for method in _ALL}
