"""The methods, one file each. A config's `method` key is a name in `METHODS`."""

from fewshot_gp.methods.base import Method
from fewshot_gp.methods.cdkt import CDKT
from fewshot_gp.methods.gp_ensemble import GPEnsemble
from fewshot_gp.methods.protonet import ProtoNet

METHODS: dict[str, type[Method]] = {method.name: method for method in (GPEnsemble, CDKT, ProtoNet)}
