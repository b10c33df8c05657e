# An overlay for any cdkt_*.yaml: several heads, adapted by Stein variational gradient descent.
method: bayesian_maml
