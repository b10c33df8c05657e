# An overlay for any cdkt_*.yaml: MAML's steps on a Gaussian over all weights.
method: abml
