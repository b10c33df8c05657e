# An overlay for any cdkt_*.yaml: a few gradient steps of the whole network in each episode.
method: maml
