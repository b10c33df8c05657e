"""Tuning the GP ensemble's default recipe."""

import logging
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from typing_extensions import override

from fewshot_gp._util.private_apis import EagerLBFGS
from fewshot_gp.calibration.folds import Fold, make_folds
from fewshot_gp.gp.deep_kernels import BASE_KERNELS
from fewshot_gp.models.ensemble.calibration import (
    Evidence,
    as_if_left_out,
    calibrate,
    logits,
    marginal_cross_entropy,
    power_at,
    without_labels,
)
from fewshot_gp.models.ensemble.model import Hyperparameters, OtherKernel, structure_weights, with_middle_layers
from fewshot_gp.models.ensemble.objective import SCALARS, HeldOutLoss, Link, decode
from fewshot_gp.models.ensemble.predictor import GPEnsemblePredictor
from fewshot_gp.models.ensemble.priors import is_one_shot, point_prior, summarise, untuned_prior
from fewshot_gp.models.ensemble.selection import Selection
from fewshot_gp.models.ensemble.trust import share_of_the_features
from fewshot_gp.models.predictor import Tuner
from fewshot_gp.records import Examples

log = logging.getLogger(__name__)

# With more held-out rows than this, one row's label hardly moves the tuned point.
_FEW_ROWS = 300
# Tuning stops after two steps in a row that gain less than this, in nats for each held-out row.
_TOLERANCE = 2e-5
# Large enough for tuning to bring back an encoder that looks like noise, but is not.
_SMALLEST_START_WEIGHT = 0.05
_SMALLEST_WEIGHT = 1e-3
# Middle layers vary more in usefulness from task to task than other encoders, so their weight's prior is wider.
_MIDDLE_SPREAD = 1.5
# A threshold lies in a tail, and so needs more held-out rows than tuning does.
_THRESHOLD_ROWS = 1200


class EnsembleTuner(Tuner):
    """Tunes the default recipe by L-BFGS, one iteration in each step.

    The objective is the folds' summed, class-balanced cross-entropy plus `½‖point‖²`. The parameter `point` holds each
    hyperparameter's distance from the mean of its learnt prior, in standard deviations. If fewer than two classes have
    a row that can be held out, nothing is tuned, and the priors' means are used.

    Args:
        train: The training rows.
        steps: The most iterations to take.
        kernel: The name of the base kernel.
        middle_layers: The positions of the encoders that are another encoder's middle layers.
        selection: The encoders and views to use, as `choose_selection` finds them. By default, `Selection.usual`.
        text_encoders: The positions of the encoders that read text, and of their middle layers.
    """

    remembered = ("_small_steps",)

    def __init__(
        self,
        train: Examples,
        steps: int = 30,
        kernel: str = "rbf",
        middle_layers: Sequence[int] = (),
        selection: Selection | None = None,
        text_encoders: Sequence[int] = (),
    ) -> None:
        super().__init__()
        self.all_rows = train
        self.selection = selection or Selection.usual(train)
        used = self.selection.encoders
        only_layers_of_clip = set(middle_layers) <= set(text_encoders)
        middle_layers = [used.index(number) for number in middle_layers if number in used]
        self.train_set = train = self.selection.examples(train)
        encoded = train.features.encoded
        self.kernel = kernel
        # A submodule, so that a checkpoint holds its parameters' initial values.
        self.base = None if kernel == "rbf" else BASE_KERNELS[kernel]().to(encoded[0])
        kernel_parameters = 0 if self.base is None else sum(x.numel() for x in self.base.parameters())
        self.point = nn.Parameter(encoded[0].new_zeros(SCALARS + len(encoded) + kernel_parameters))
        self.summary = summarise(train, middle_layers)
        if only_layers_of_clip:
            # These terms were learnt with DINOv2, whose features vary little only on hard tasks. CLIP's always do.
            self.summary |= {"layers": 0.0, "middle_wobble": 0.0}
        self.centre, self.spread = point_prior(self.summary, len(encoded), kernel_parameters, encoded[0])
        self.losses = [] if is_one_shot(train) else [HeldOutLoss(train, fold) for fold in make_folds(train)]
        self.shaping, ratio = untuned_prior(self.summary, encoded[0])
        weights = structure_weights(train.features, _SMALLEST_START_WEIGHT if self.losses else _SMALLEST_WEIGHT)
        self.weights = with_middle_layers(weights, middle_layers, ratio)
        self.spread[[SCALARS + number for number in middle_layers]] *= _MIDDLE_SPREAD
        self.evidence = max(1.0, sum(float(loss.weights.sum()) for loss in self.losses))
        self.tunes = bool(self.losses)
        self.steps = steps if self.tunes else 1
        self._evaluated: dict[tuple[float, ...], tuple[Tensor, Tensor]] = {}
        self._small_steps = 0

    @override
    def make_optimizer(self) -> Optimizer:
        return EagerLBFGS([self.point], max_iter=1, max_eval=8, line_search_fn="strong_wolfe")

    @override
    def step(self, optimizer: Optimizer) -> dict[str, float]:
        before = self._evaluate()
        optimizer.step(self._evaluate)
        after = self._evaluate()
        self._small_steps = self._small_steps + 1 if before - after < _TOLERANCE else 0
        self.converged = self._small_steps >= 2
        return {"loss": after} if self.tunes else {}

    def _decode(self, point: Tensor) -> tuple[Hyperparameters, Link]:
        other = None if self.base is None else OtherKernel(self.kernel, self.base.to(point), self.base.state_dict())
        return decode(self.centre + self.spread * point, self.weights, other, self.shaping)

    def _evaluate(self) -> float:
        """Return the objective divided by the held-out rows' total weight, and leave its gradient in `point.grad`."""
        # Each step of L-BFGS starts by asking again for the point that its last line search ended on.
        key = tuple(self.point.tolist())
        if key not in self._evaluated:
            value = self.point.detach().square().sum() / 2
            gradient = self.point.detach().clone()
            with torch.enable_grad(), torch.autocast(self.point.device.type, enabled=False):
                for held_out_loss in self.losses:  # One fold's graph at a time, to bound memory.
                    loss = held_out_loss(*self._decode(self.point))
                    gradient += torch.autograd.grad(loss, self.point)[0]
                    value += loss.detach()
            self._evaluated[key] = value / self.evidence, gradient / self.evidence
        value, gradient = self._evaluated[key]
        self.point.grad = gradient.clone()
        return float(value)

    @torch.no_grad()
    def untuned_loss(self) -> float:
        """Return the held-out rows' mean cross-entropy under the priors' means."""
        hyper, link = self._decode(torch.zeros_like(self.point))
        z = logits(torch.cat([loss.scores(hyper) for loss in self.losses]), link.width)
        labels = torch.cat([loss.labels for loss in self.losses])
        weights = torch.cat([loss.weights for loss in self.losses]).double()
        return marginal_cross_entropy(Evidence(hyper, float(link.width), self.summary, None, (z, labels, weights)))

    @torch.no_grad()
    def evidence_at_the_point(self) -> Evidence:
        """Return the current hyperparameters, with the held-out predictions that calibration needs.

        Call it only once tuning is over, since it discards the folds that tuning uses.
        """
        point = self.point.detach().to(self.centre.device)
        hyper, link = self._decode(point)
        if not self.tunes:
            return self._evidence_without_folds(hyper, float(link.width))

        # Free the folds on return, since their cosines take more memory than the final kernel.
        losses = self.losses
        self.losses = []
        tuning_rows = sum(len(loss.labels) for loss in losses)
        parts = []
        for fold in make_folds(self.train_set, _THRESHOLD_ROWS):
            reusable = (loss for loss in losses if _same_rows(loss.fold, fold))
            loss = next(reusable, None) or HeldOutLoss(self.train_set, fold)
            probabilities, variances = loss.predict(hyper, link._replace(power=power_at(0, link.width)))
            parts.append((variances, probabilities.clamp_min(1e-300).log(), loss.labels, fold.weights.double()))
        variances, row_logits, labels, weights = map(torch.cat, zip(*parts, strict=True))

        def logits_at(point: Tensor) -> Tensor:
            hyper, link = self._decode(point)
            return logits(torch.cat([loss.scores(hyper) for loss in losses]), link.width)

        if self.evidence <= _FEW_ROWS and tuning_rows == len(labels):
            tuned_scale = float(link.power / power_at(0, link.width))
            row_logits = as_if_left_out(logits_at, point, tuned_scale, labels, weights)
        return Evidence(hyper, float(link.width), self.summary, variances, (row_logits, labels, weights))

    def _evidence_without_folds(self, hyper: Hyperparameters, width: float) -> Evidence:
        """Return the evidence for a task in which nothing could be tuned."""
        evidence = without_labels(self.train_set, hyper, width, self.summary)
        share = share_of_the_features(self.train_set, 1 - self.summary["skill"])
        if share == 1:
            return evidence
        # Keep the summaries, since the prior on the scale was learnt with the features at their full weight.
        reduced = without_labels(self.train_set, hyper.with_features_at(share), width, {})
        return reduced._replace(summary=evidence.summary)

    @override
    def predictor(self) -> GPEnsemblePredictor:
        if not self.tunes:
            log.warning(
                "At most one class has two independent images, so none is held out. Probabilities are calibrated by "
                "the one-shot rule, from what other tasks have shown, and are less reliable than with two or more."
            )
        return self.calibrated()

    def calibrated(self) -> GPEnsemblePredictor:
        """Return the model as `predictor` does, but without any warning."""
        evidence = self.evidence_at_the_point()
        link, held_out = calibrate(evidence)
        model = GPEnsemblePredictor(self.all_rows, evidence.hyper, link, self.selection)
        model.held_out = held_out
        return model


def _same_rows(first: Fold, second: Fold) -> bool:
    return torch.equal(first.held_out, second.held_out) and torch.equal(first.kept, second.kept)
