"""Training, tuning and calibrating any baseline on frozen features."""

import logging
import math
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.optim import Optimizer
from typing_extensions import override

from fewshot_gp._util.seeding import generator
from fewshot_gp.calibration.decisions import HeldOut
from fewshot_gp.calibration.folds import make_folds
from fewshot_gp.calibration.links import fit_temperature, log_softmax_link
from fewshot_gp.errors import FewShotError
from fewshot_gp.models.baselines.frozen.base import FrozenBaseline, Problem, Scorer, Text
from fewshot_gp.models.baselines.frozen.scores import ScorePredictor
from fewshot_gp.models.predictor import PREDICTORS, Tuner
from fewshot_gp.records import Examples

log = logging.getLogger(__name__)

_WARM_UP_RATE = 1e-5


class _Fit(NamedTuple):
    """One model that is being fitted, with its training examples and, if it is trained, its optimizer."""

    train: Examples
    model: Scorer
    optimizer: Optimizer | None

    def parameters(self) -> list[Tensor]:
        if self.optimizer is None:
            return []
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]


class Search(Tuner):
    """A grid search that fits a baseline, chooses its hyperparameters on held-out images, and calibrates it.

    Each of the baseline's settings gets one round, which fits it and scores its variants. They are scored on the
    validation set or, if there is none, by cross-validation. The most accurate variant wins, and the earlier one on a
    tie. Its held-out scores give a factor for the model's temperature. Without a validation set, a last round fits the
    winner on all the training examples.

    One step is one epoch of a round, so a long training can be stopped and resumed.

    Args:
        baseline: The method to fit.
        train: The training examples.
        validation: The validation examples, or None.
        seed: The seed of the initial weights and of the order of the batches.
        text: The classes' text, for a baseline that needs it.

    Attributes:
        trials: The number of rounds that try a setting. It is 0 if no example can be held out.
        round: The number of the current round, from 0.
        epoch: The number of finished epochs in that round.
        best: The best accuracy so far, and the positions of its setting and variant. Once they are known, it also
            holds the calibration and the exported model.
    """

    remembered = ("round", "epoch", "best")

    def __init__(
        self,
        baseline: FrozenBaseline,
        train: Examples,
        validation: Examples | None,
        seed: int,
        text: Text | None = None,
    ) -> None:
        super().__init__()
        self.baseline = baseline
        self.train_set = train
        self.validation = validation
        self.seed = seed
        self.text = text
        self.folds = [] if validation is not None else make_folds(train)
        self.settings = baseline.settings()
        self.epochs = baseline.count_epochs(train)
        self.trials = len(self.settings) if validation is not None or self.folds else 0
        rounds = self.trials + 1 if validation is None else self.trials
        self.steps = max(1, self.epochs) * rounds
        self.round = 0
        self.epoch = 0
        self.best: dict[str, Any] = {"accuracy": -1.0, "setting": 0, "variant": 0}
        self._fits = self._start_round()  # Now, so that a baseline that refuses the problem does so at once.

    @override
    def progress(self) -> dict[str, Any]:
        fits = [(fit.parameters(), fit.optimizer.state_dict()) for fit in self._fits if fit.optimizer]
        return super().progress() | {"fits": fits}

    @override
    def resume(self, progress: dict[str, Any]) -> None:
        super().resume({key: value for key, value in progress.items() if key != "fits"})
        self._fits = self._start_round() if progress["fits"] else []
        for fit, (parameters, state) in zip(self._fits, progress["fits"], strict=True):
            cast(Optimizer, fit.optimizer).load_state_dict(state)
            for parameter, value in zip(fit.parameters(), parameters, strict=True):
                parameter.detach().copy_(value)

    @override
    def step(self, optimizer: None) -> dict[str, float]:
        logged = {}
        with torch.autocast(self.train_set.labels.device.type, enabled=False):
            if not self._fits:
                self._fits = self._start_round()
            if self.epochs:
                logged["loss"] = sum(self._train_epoch(fit) for fit in self._fits) / len(self._fits)
            self.epoch += 1
            if self.epoch >= self.epochs:
                variants_by_fold = [self.baseline.variants(fit.model) for fit in self._fits]
                if self.round < self.trials:
                    logged["held_out_accuracy"] = self._judge(list(zip(*variants_by_fold, strict=True)))
                else:
                    self._keep(variants_by_fold[0][self.best["variant"]])
                self._go_to_round(self.round + 1)
        return logged

    @override
    def predictor(self) -> ScorePredictor:
        if "model" not in self.best and self.round < self.trials:
            # The search was cut short, so fit the best setting so far on all the examples.
            self._go_to_round(self.trials)
        while "model" not in self.best:
            self.step(None)
        kind, settings, tensors = self.best["model"]
        on_device = {name: tensor.to(self.train_set.labels.device) for name, tensor in tensors.items()}
        model = cast(ScorePredictor, PREDICTORS[kind].restore(settings, on_device))
        if not self.trials:
            log.warning("With one image a class and no validation set, nothing is tuned, and nothing is calibrated.")
        if "temperature" in self.best:
            model.temperature *= self.best["temperature"]
            model.held_out = HeldOut.from_tensors(self.best["held_out"])
        return model

    def _go_to_round(self, number: int) -> None:
        self.round = number
        self.epoch = 0
        self._fits = []

    def _start_round(self) -> list[_Fit]:
        """Start the current round's models: one for each fold, or one on all the training examples."""
        is_trial = self.round < self.trials
        setting = self.settings[self.round if is_trial else self.best["setting"]]
        if is_trial and self.folds:
            training_sets = [self.train_set.select(fold.kept) for fold in self.folds]
        else:
            training_sets = [self.train_set]
        fits = []
        for train in training_sets:
            random = torch.Generator().manual_seed(int(generator(self.seed, "start", 0).integers(2**63)))
            model = self.baseline.start(Problem(train, self.text, random), setting)
            optimizer = self.baseline.optimizer(model, setting) if self.epochs else None
            fits.append(_Fit(train, model, optimizer))
        return fits

    @torch.enable_grad()
    def _train_epoch(self, fit: _Fit) -> float:
        """Train one model for one epoch, and return its mean loss."""
        # The papers draw a new crop of every image in every epoch. One of its cached crops stands in for that.
        train = fit.train.with_one_crop(generator(self.seed, "crops", self.epoch))
        optimizer = cast(Optimizer, fit.optimizer)
        order = train.labels.new_tensor(generator(self.seed, "batches", self.epoch).permutation(len(train.labels)))
        batches = order.split(self.baseline.rows_a_step)
        losses = []
        for number, rows in enumerate(batches):
            decay = (1 + math.cos(math.pi * (self.epoch + number / len(batches)) / self.epochs)) / 2
            for group in optimizer.param_groups:
                rate = decay * group.setdefault("initial_lr", group["lr"])
                group["lr"] = _WARM_UP_RATE if self.baseline.warms_up and self.epoch == 0 else rate
            loss = cross_entropy(fit.model.scores(train.features.select(rows)), train.labels[rows])
            loss = loss + self.baseline.penalty(fit.model)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
        mean_loss = float(torch.stack(losses).mean())
        if not math.isfinite(mean_loss):
            raise FewShotError(f"{self.baseline.name} diverged in epoch {self.epoch + 1}. Lower its learning rate.")
        return mean_loss

    def _judge(self, variants: list[tuple[ScorePredictor, ...]]) -> float:
        """Score this round's variants on held-out examples, and record the best one if it beats all earlier rounds.

        Args:
            variants: For each variant, its model from each fold. With a validation set there is one model each.

        Returns:
            The accuracy of this round's best variant.
        """
        if self.folds:
            held_sets = [self.train_set.select(fold.held_out) for fold in self.folds]
        else:
            held_sets = [cast(Examples, self.validation)]
        labels = torch.cat([held.labels for held in held_sets])
        accuracies = self._accuracies(variants, held_sets, labels)
        accuracy = max(accuracies)
        if accuracy > self.best["accuracy"]:
            winner = accuracies.index(accuracy)
            pairs = zip(variants[winner], held_sets, strict=True)
            scores = torch.cat([model.predict(held.features).scores / model.temperature for model, held in pairs])
            temperature = fit_temperature(scores, labels)
            weights = torch.cat([fold.weights for fold in self.folds]) if self.folds else None
            held_out = HeldOut.of(log_softmax_link(scores.double(), temperature).exp(), labels, weights=weights)
            self.best = {
                "accuracy": accuracy,
                "setting": self.round,
                "variant": winner,
                "temperature": temperature,
                "held_out": held_out.tensors(),
            }
            if not self.folds:
                self._keep(variants[winner][0])
        return accuracy

    @torch.no_grad()
    def _accuracies(
        self, variants: list[tuple[ScorePredictor, ...]], held_sets: list[Examples], labels: Tensor
    ) -> list[float]:
        """Return each variant's accuracy on all the held-out examples, whose concatenated labels are `labels`."""
        variants_by_fold = zip(*variants, strict=True)
        scores_by_fold = [
            self.baseline.variant_scores(models, held.features)
            for models, held in zip(variants_by_fold, held_sets, strict=True)
        ]
        accuracies = []
        for fold_scores in zip(*scores_by_fold, strict=True):
            guesses = torch.cat(fold_scores).argmax(-1)
            accuracies.append(float((guesses == labels).double().mean()))
        return accuracies

    def _keep(self, model: ScorePredictor) -> None:
        """Record `model` as the result, in a form that a checkpoint can hold."""
        settings, tensors = model.export()
        self.best["model"] = (model.kind, settings, tensors)
