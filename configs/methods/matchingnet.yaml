# An overlay for any cdkt_*.yaml: attention over the support images.
method: matchingnet
