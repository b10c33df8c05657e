"""Bayesian few-shot image classification with Gaussian processes."""

import importlib
from typing import TYPE_CHECKING, Any

from fewshot_gp.version import __version__

if TYPE_CHECKING:
    from fewshot_gp.estimator import GPEnsembleClassifier
    from fewshot_gp.inference.classifier import ImageClassifier

__all__ = ["GPEnsembleClassifier", "ImageClassifier", "__version__"]


def __getattr__(name: str) -> Any:
    # On first use, so that importing the package does not import torch.
    modules = {"GPEnsembleClassifier": "estimator", "ImageClassifier": "inference.classifier"}
    if name in modules:
        return getattr(importlib.import_module(f"fewshot_gp.{modules[name]}"), name)
    raise AttributeError(f"module 'fewshot_gp' has no attribute '{name}'")
