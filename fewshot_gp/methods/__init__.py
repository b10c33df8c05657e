"""The LightningModules: our two methods, and one for each rival. A config's `method` key is a name in `METHODS`."""

from fewshot_gp.methods.base import Method
from fewshot_gp.methods.cdkt import CDKT
from fewshot_gp.methods.gp_ensemble import GPEnsemble
from fewshot_gp.methods.rivals import method_of
from fewshot_gp.rivals import RIVALS

_ALL: list[type[Method]] = [GPEnsemble, CDKT, *map(method_of, RIVALS)]
METHODS = {method.name: method for method in _ALL}
