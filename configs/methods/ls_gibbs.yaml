# An overlay for any cdkt_*.yaml: the logistic-softmax GP, by Gibbs sampling. It has model.objective ml or pl.
method: ls_gibbs
