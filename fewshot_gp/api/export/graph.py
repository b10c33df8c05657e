"""A saved model as one torch module from preprocessed pixels to an answer, which torch's exporter can trace."""

from collections.abc import Callable, Sequence
from typing import cast

import torch
from torch import Tensor, nn
from torch.func import functional_call

from fewshot_gp.api.export import pixels
from fewshot_gp.api.export.decisions import Decisions, Variance
from fewshot_gp.api.heads import Head, SupportHead
from fewshot_gp.calibration.decisions import Policy
from fewshot_gp.encoders.frozen import FrozenEncoder
from fewshot_gp.images.reading import ImageFormat
from fewshot_gp.models.ensemble.named import NamedClassesPredictor
from fewshot_gp.models.ensemble.predictor import ExactGPPredictor
from fewshot_gp.records import Features
from fewshot_gp.saved import SavedModel

_FEWEST_TO_QUANTISE = 16_384

Judge = Callable[[list[Tensor]], tuple[Tensor, Variance | None]]
"""A function from each encoder's features of one image to its class probabilities [1, C], and any variance."""


def _of_the_ensemble(gp: ExactGPPredictor) -> Callable[[Features], tuple[Tensor, Variance]]:
    """Return a function from one image's features to the GP ensemble's probabilities and variance."""
    # ONNX has no triangular solve, so the Cholesky factor is inverted here, in float64.
    dtype = gp.posterior.factor.dtype
    factor = gp.posterior.factor.double()
    inverse = torch.linalg.solve_triangular(factor, torch.eye(len(factor)).to(factor), upper=False)
    inverse = inverse.mT.to(dtype).contiguous()

    def judge(features: Features) -> tuple[Tensor, Variance]:
        features = features.to(dtype)
        embedded = gp.embed(features)
        cross = gp.kernel(embedded)
        mean = gp.prior_mean(features, embedded) + gp.posterior.mean(cross)
        return gp.calibrate(mean), Variance(gp.prior_variance, -(cross @ inverse).square().sum())

    return judge


def _of_a_support_set(head: SupportHead) -> Judge:
    def judge(encoded: list[Tensor]) -> tuple[Tensor, Variance | None]:
        found = head.judge(encoded)
        return found.probabilities, None if found.variance is None else Variance(0.0, found.variance[0])

    return judge


def judge_of(model: SavedModel, head: Head) -> Judge:
    """Return a traceable function from one image's features to its class probabilities and its variance.

    Args:
        model: The saved model.
        head: The model's classifier on features. For an episodic model, it holds the support set.
    """
    if isinstance(head, SupportHead):
        return _of_a_support_set(head)
    predictor = model.predictor
    named = predictor if isinstance(predictor, NamedClassesPredictor) else None
    gp = cast(ExactGPPredictor | None, predictor if named is None else named.inner)
    ensemble = None if gp is None else _of_the_ensemble(gp)

    def judge(encoded: list[Tensor]) -> tuple[Tensor, Variance | None]:
        features = Features.with_prior(encoded, model.prior_encoder, model.text_embeddings)
        if named is not None:
            return named.combined(features, None if ensemble is None else lambda rows: ensemble(rows)[0]), None
        assert ensemble is not None
        return ensemble(features)

    return judge


class Encoders(nn.Module):
    """A module from preprocessed pixels to each frozen encoder's features.

    Without any encoder, the pixels are passed on for the model's own backbone.

    Args:
        names: The encoders' names, for messages.
        encoders: The loaded encoders.
        model: The saved model. If it has a backbone on pixels, that decides the preprocessing.

    Attributes:
        steps: The preprocessing of each input. Encoders with the same one share an input.
    """

    def __init__(self, names: Sequence[str], encoders: Sequence[FrozenEncoder], model: SavedModel) -> None:
        super().__init__()
        self.encoders = encoders
        self.networks = nn.ModuleList(dict.fromkeys(encoder.network for encoder in encoders))
        self.steps = {
            id(encoder.preprocess): pixels.of_an_encoder(encoder, name)
            for name, encoder in zip(names, encoders, strict=True)
        }
        inputs = getattr(model.predictor, "inputs", None)
        if isinstance(inputs, ImageFormat):
            self.steps = {0: pixels.of_a_format(inputs)}

    def forward(self, *inputs: Tensor) -> list[Tensor]:
        """Return each encoder's features of one image, [1, features].

        Args:
            *inputs: The image as each of the `steps` has preprocessed it, [1, channels, height, width].
        """
        by_step = dict(zip(self.steps, inputs, strict=True))  # A tap must get its network's own tensor.
        return [encoder.image_features(by_step[id(encoder.preprocess)]) for encoder in self.encoders] or list(inputs)


def quantised(network: nn.Module) -> dict[str, tuple[Tensor, Tensor]]:
    """Return the large weights of the usual layers by name, each as int8 values and one scale for each output.

    Any other matrix stays as it is, since its first axis may be the input's, as in CLIP's last projection.
    OpenVINO gives wrong products, without a word, if the scales run along that axis.
    """
    found = {}
    for prefix, layer in network.named_modules():
        is_attention = hasattr(layer, "in_proj_weight")  # torch's own, or open_clip's.
        if not (is_attention or isinstance(layer, nn.Linear | nn.Conv2d)):
            continue
        for name, weight in layer.named_parameters(prefix, recurse=False):
            if weight.ndim > 1 and weight.numel() >= _FEWEST_TO_QUANTISE:
                scale = weight.abs().amax(list(range(1, weight.ndim)), keepdim=True).clamp_min(1e-12) / 127
                found[name] = (weight / scale).round().to(torch.int8), scale
    return found


class Graph(nn.Module):
    """The module that is exported: the encoders, the classifier, and the decisions for one image.

    Args:
        model: The saved model.
        head: The model's classifier on features.
        encoders: The model's frozen encoders.
        policy: Decides the thresholds for abstaining and for conformal sets.
        int8: Whether the frozen encoders' large weights are kept in 8 bits.
    """

    def __init__(self, model: SavedModel, head: Head, encoders: Encoders, policy: Policy, int8: bool) -> None:
        super().__init__()
        self.encoders = encoders
        self.judge = judge_of(model, head)
        self.trained = model.predictor if isinstance(model.predictor, nn.Module) else None
        self.decisions = Decisions(head.held_out, policy)
        self.quantised = quantised(encoders) if int8 else {}

    def forward(self, *inputs: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return one image's probabilities, variance, whether to abstain, and conformal set, as `Decisions` does.

        Args:
            *inputs: The image as each of the encoders' `steps` has preprocessed it, [1, channels, height, width].
        """
        weights = {name: whole.float() * scale for name, (whole, scale) in self.quantised.items()}
        probabilities, variance = self.judge(functional_call(self.encoders, weights, inputs))
        return self.decisions(probabilities[0], variance)
