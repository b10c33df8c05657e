"""What CDKT maximises across episodes."""

from torch import Tensor
from torch.nn.functional import one_hot

from fewshot_gp.models.cdkt import mean_field
from fewshot_gp.models.cdkt.likelihood import expected_log_likelihood, log_predictive_probabilities
from fewshot_gp.models.cdkt.predictor import CDKTPredictor
from fewshot_gp.models.cdkt.recipes import Settings
from fewshot_gp.records import Tasks


def marginal(gp: CDKTPredictor, settings: Settings, tasks: Tasks, query_labels: Tensor) -> Tensor:
    """`ELBO / N` of the N support and query points together, [B]."""
    features, labels = tasks.joined(query_labels)
    kernel = gp.scale * gp.base.gram(features)
    targets = one_hot(labels, tasks.ways).mT.to(kernel.dtype)
    posterior = mean_field.infer(kernel, targets, gp.temperature, gp.mean, settings.train_sweeps)
    if settings.ml_bound == "augmented":
        return mean_field.elbo(posterior, targets, gp.temperature) / labels.shape[1]
    fit = expected_log_likelihood(posterior.mean.mT, posterior.variance.mT, gp.temperature, gp.samples)
    return ((fit * targets.mT).sum((1, 2)) - posterior.kl_divergence()) / labels.shape[1]


def predictive(gp: CDKTPredictor, settings: Settings, tasks: Tasks, query_labels: Tensor) -> Tensor:
    """`log E p(y | f)` or `E log p(y | f)` of each query given the support, [B, M]."""
    average = expected_log_likelihood if settings.pl_average == "logs" else log_predictive_probabilities
    logs = average(*gp.latents(tasks, settings.train_sweeps), gp.temperature, gp.samples)
    return (logs * one_hot(query_labels, tasks.ways)).sum(-1)
