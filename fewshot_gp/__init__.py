"""Bayesian few-shot image classification with Gaussian processes."""

from typing import TYPE_CHECKING, Any

from fewshot_gp.version import __version__

if TYPE_CHECKING:
    from fewshot_gp.estimator import GPEnsembleClassifier

__all__ = ["GPEnsembleClassifier", "__version__"]


def __getattr__(name: str) -> Any:
    # On first use, so that importing the package does not import torch.
    if name == "GPEnsembleClassifier":
        from fewshot_gp.estimator import GPEnsembleClassifier

        return GPEnsembleClassifier
    raise AttributeError(f"module 'fewshot_gp' has no attribute '{name}'")
