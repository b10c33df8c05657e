"""The GP ensemble: Miao et al., "Bayesian Exploration of Pre-trained Models for Low-shot Image Classification".

`recipes` holds its keys. The default recipe is `whitening`, `model`, `priors`, `objective`, `tuner` and
`calibration`, and the paper's is `paper`, `evidence` and `paper_tuner`. Both end in a `predictor`.
"""
