# An overlay for any cdkt_*.yaml: the one-vs-each GP, by Gibbs sampling. It has model.objective ml or pl.
method: ove_pg
