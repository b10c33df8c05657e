"""CDKT: Ke, Cao, Ling and Zhou, "Revisiting Logistic-softmax Likelihood in Bayesian Meta-learning" (2023).

`recipes` holds its keys, `likelihood` and `mean_field` work inside an episode, and `objectives` across episodes.
"""
