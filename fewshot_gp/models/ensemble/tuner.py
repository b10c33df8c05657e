"""Tuning the GP ensemble's default recipe."""

import logging

import torch
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer

from fewshot_gp.calibration.decisions import HeldOut, Sample
from fewshot_gp.calibration.folds import make_folds
from fewshot_gp.gp.deep_kernels import BASE_KERNELS
from fewshot_gp.models.ensemble.model import Hyperparameters, OtherKernel, structure_weights
from fewshot_gp.models.ensemble.objective import SCALARS, HeldOutLoss, Link, decode
from fewshot_gp.models.ensemble.one_shot import one_shot_rule, unseen_variances
from fewshot_gp.models.ensemble.predictor import GPEnsemblePredictor
from fewshot_gp.models.predictor import Tuner
from fewshot_gp.records import Examples

log = logging.getLogger(__name__)

# In nats a held-out row.
_TOLERANCE = 2e-5
# Large enough for tuning to bring back an encoder that looks like noise, but is not.
_SMALLEST_START_WEIGHT = 0.05
# A threshold lies in a tail, and so needs more held-out rows than tuning does.
_THRESHOLD_ROWS = 1200


class EnsembleTuner(Tuner):
    """L-BFGS on the folds' summed, class-balanced cross-entropy plus `½‖t‖²`. A step is one iteration."""

    remembered = ("_small_steps",)

    def __init__(self, train: Examples, steps: int = 30, kernel: str = "rbf") -> None:
        super().__init__()
        self.train_set = train
        encoded = train.features.encoded
        # A submodule, so that a checkpoint holds where its parameters started.
        self.kernel, self.base = kernel, None if kernel == "rbf" else BASE_KERNELS[kernel]().to(encoded[0])
        own = 0 if self.base is None else sum(x.numel() for x in self.base.parameters())
        self.point = nn.Parameter(encoded[0].new_zeros(SCALARS + len(encoded) + own))
        self.weights = structure_weights(train.features, _SMALLEST_START_WEIGHT)
        self.losses = [HeldOutLoss(train, fold) for fold in make_folds(train)]
        self.evidence = max(1.0, sum(float(loss.weights.sum()) for loss in self.losses))
        self.tunes = bool(self.losses)
        self.steps = steps if self.tunes else 1
        self._evaluated: dict[tuple[float, ...], tuple[Tensor, Tensor]] = {}
        self._small_steps = 0

    def make_optimizer(self) -> Optimizer:
        return LBFGS([self.point], max_iter=1, max_eval=8, line_search_fn="strong_wolfe")

    def step(self, optimizer: Optimizer) -> dict[str, float]:
        before = self._evaluate()
        optimizer.step(self._evaluate)
        after = self._evaluate()
        self._small_steps = self._small_steps + 1 if before - after < _TOLERANCE else 0
        self.converged = self._small_steps >= 2
        return {"loss": after} if self.tunes else {}

    def _decode(self, point: Tensor) -> tuple[Hyperparameters, Link]:
        if self.base is None:
            return decode(point, self.weights)
        return decode(point, self.weights, OtherKernel(self.kernel, self.base.to(point), self.base.state_dict()))

    def _evaluate(self) -> float:
        """The objective a held-out row, with its gradient left in `point.grad`."""
        # Each step of L-BFGS starts by asking again for the point that its last line search ended on.
        key = tuple(self.point.tolist())
        if key not in self._evaluated:
            value, gradient = self.point.detach().square().sum() / 2, self.point.detach().clone()
            with torch.enable_grad(), torch.autocast(self.point.device.type, enabled=False):
                for held_out_loss in self.losses:  # One fold's graph at a time, to bound memory.
                    loss = held_out_loss(*self._decode(self.point))
                    gradient += torch.autograd.grad(loss, self.point)[0]
                    value += loss.detach()
            self._evaluated[key] = value / self.evidence, gradient / self.evidence
        value, gradient = self._evaluated[key]
        self.point.grad = gradient.clone()
        return float(value)

    def predictor(self) -> GPEnsemblePredictor:
        hyper, link = self._decode(self.point.detach().to(self.train_set.labels.device))
        if not self.tunes:
            return self._at_one_shot(hyper)
        held_out = self._held_out(hyper, link)
        self.losses = []  # Their cosines are larger than the final kernel.
        power = float(link.power) * confidence_gain(self.train_set)
        model = GPEnsemblePredictor(self.train_set, hyper, {"power": power, "width": float(link.width)})
        model.held_out = held_out
        return model

    def _held_out(self, hyper: Hyperparameters, link: Link) -> HeldOut:
        parts = []
        for fold in make_folds(self.train_set, _THRESHOLD_ROWS):
            same = (loss for loss in self.losses if all(map(torch.equal, loss.fold[:2], fold[:2])))
            loss = next(same, None) or HeldOutLoss(self.train_set, fold)
            probabilities, variances = loss.predict(hyper, link)
            parts.append((probabilities, loss.labels, variances, fold.weights))
        return HeldOut.of(*map(torch.cat, zip(*parts, strict=True)))

    def _at_one_shot(self, start: Hyperparameters) -> GPEnsemblePredictor:
        log.warning(
            "With one image a class, none can be held out. Probabilities are calibrated by the one-shot rule, "
            "from the scores of held-out classes, and are less reliable than with two or more."
        )
        model = GPEnsemblePredictor(self.train_set, *one_shot_rule(self.train_set, start))
        if (variances := unseen_variances(self.train_set, model.hyper)) is not None:
            model.held_out = HeldOut(variance=Sample.of(variances))
        return model


def confidence_gain(train: Examples) -> float:
    """How much sharper the final link should be than the folds' own.

    A fold sees one example of a class that has two, and is markedly less accurate than the final fit. Over eight
    data sets a factor of 1.25 made up for that. From three examples on, none was needed.
    """
    return 1 + 0.25 * float((train.counts() == 2).double().mean())
