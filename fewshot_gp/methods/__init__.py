"""The methods, one file each. A config's `method` key is a name in `METHODS`."""

from fewshot_gp.methods.base import Method
from fewshot_gp.methods.cdkt import CDKT
from fewshot_gp.methods.gda import GDA
from fewshot_gp.methods.gp_ensemble import GPEnsemble
from fewshot_gp.methods.linear_probe import LinearProbe
from fewshot_gp.methods.protonet import ProtoNet

METHODS: dict[str, type[Method]] = {method.name: method for method in (GPEnsemble, LinearProbe, GDA, CDKT, ProtoNet)}
