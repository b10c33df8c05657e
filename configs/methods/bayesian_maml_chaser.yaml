# An overlay for any cdkt_*.yaml: Bayesian MAML, trained on the chaser loss.
method: bayesian_maml_chaser
