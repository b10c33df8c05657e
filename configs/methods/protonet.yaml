# An overlay for any cdkt_*.yaml: ProtoNet with the same data, episodes, backbone and budget.
method: protonet
