# An overlay for any cdkt_*.yaml: deep-kernel GP regression on the labels.
method: dkt
