"""Bayesian few-shot image classification with Gaussian processes."""

__version__ = "0.1.0"
