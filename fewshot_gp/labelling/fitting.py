"""Refitting the model in a background thread whenever the labels change, so that no user action waits for it."""

import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from fewshot_gp.api.pile import Pile
from fewshot_gp.api.pile_images import PileOfImages
from fewshot_gp.api.shares import Shares
from fewshot_gp.errors import FewShotError, brief
from fewshot_gp.labelling.catalogue import Catalogue

log = logging.getLogger(__name__)

_MOST_FITS_WITHOUT_ESTIMATE = 4


@dataclass(frozen=True)
class Inputs:
    """All that a fit depends on. Two are equal if they give the same fit.

    Attributes:
        images: The features.
        classes: The names, in the order of the probabilities' columns.
        labels: The class of each labelled row of the features, in the order in which they were labelled.
        suggested: The labelled rows that the model suggested, as opposed to those that the user chose.
        skipped: The rows that are never suggested.
        ruled_out: For each class, the unlabelled rows that the user has marked as not of that class.
        earlier_names: The present name of each class of the model that the page started from, unless it was deleted.
        catalogue: It tells which photo each row is.
        step: The position in the journal (the log of changes) at which the classes had these names.
    """

    images: PileOfImages
    classes: list[str]
    labels: dict[int, str]
    suggested: set[int]
    skipped: set[int]
    ruled_out: dict[str, set[int]]
    earlier_names: dict[str, str]
    catalogue: Catalogue = field(compare=False)
    step: int = field(compare=False)


class PileFit(NamedTuple):
    """The result of fitting the model to the labels.

    Attributes:
        inputs: What it was fitted on.
        pile: The fitted model, which holds all photos, labelled or not.
        probabilities: The class probabilities, of shape [photos, classes], or None if there are fewer than two classes.
        rare_suspects: The rows that are predicted to be of a common class, but look like a rare class when classified
            on their own. Each is mapped to that rare class and its probability.
    """

    inputs: Inputs
    pile: Pile
    probabilities: np.ndarray | None
    rare_suspects: dict[int, tuple[str, float]]


class Estimate(NamedTuple):
    """What is estimated from a fit.

    Attributes:
        inputs: What the fit was of.
        interval: The 90% interval for the accuracy on the unlabelled photos.
        stopped_helping: Whether more labels have stopped helping.
        shares: Each class's share of all photos.
    """

    inputs: Inputs | None = None
    interval: tuple[float, float] | None = None
    stopped_helping: bool = False
    shares: Shares | None = None


class Fitter:
    """Refits the model in a background thread whenever new inputs are submitted. The constructor does the first fit.

    Args:
        inputs: The inputs of the first fit.
        on_estimate: Called from the fitting thread with each new estimate.

    Attributes:
        fit: The latest fit, which may be of earlier inputs.
        fits: How many fits there have been.
        estimate: The latest estimate.
        failure: Why the newest inputs could not be fitted. It is empty if they could.
    """

    def __init__(self, inputs: Inputs, on_estimate: Callable[[Estimate], None]) -> None:
        self._changed = threading.Condition()
        self._wanted = inputs
        self._on_estimate = on_estimate
        self._is_closed = False
        self._unlabelled: tuple[PileOfImages, Pile] | None = None
        self.fit = self._fitted(inputs)
        self.fit.pile.suggest(1)  # This finds the neighbours, which the page would otherwise wait for.
        self.fits = 1
        self.estimate = Estimate()
        self.failure = ""
        self._thread = threading.Thread(target=self._follow, daemon=True)
        self._thread.start()

    @property
    def wanted(self) -> Inputs:
        """The newest inputs."""
        return self._wanted

    def submit(self, inputs: Inputs) -> None:
        """Ask for a fit of these inputs, in place of any that have not been begun."""
        with self._changed:
            if inputs != self._wanted:
                self._wanted = inputs
                self.failure = ""
                self._changed.notify_all()

    def newest(self, patience: float | None) -> PileFit:
        """Return the fit of the newest inputs, or the one before if that takes more than `patience` seconds.

        With no limit on the patience, a failed fit is raised as a `FewShotError`.
        """
        with self._changed:
            self._changed.wait_for(lambda: self.failure or self.fit.inputs is self._wanted, patience)
            if self.failure and patience is None:
                raise FewShotError(self.failure)
            return self.fit

    def close(self) -> None:
        """Stop the thread, once it has finished its fit."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
        self._thread.join()

    def _follow(self) -> None:
        """Fit each new set of inputs and estimate the accuracy, until the fitter is closed."""
        inputs = None
        fits_without_estimate = 0
        while (inputs := self._next_inputs(inputs)) is not None:
            try:
                if self.fit.inputs is not inputs:
                    self._publish(self._fitted(inputs))
                fits_without_estimate += 1
                # The estimate takes three more fits, so it is put off while labels keep coming.
                if self._wanted is inputs or fits_without_estimate > _MOST_FITS_WITHOUT_ESTIMATE:
                    estimate = _estimated(self.fit)
                    self._on_estimate(estimate)
                    self.estimate = estimate
                    fits_without_estimate = 0
            except Exception as error:  # The labels are safe, and the page must say why there is no model.
                if not isinstance(error, FewShotError):
                    log.exception("The model could not be fitted.")
                with self._changed:
                    if self._wanted is inputs:
                        self.failure = f"The model could not be fitted: {brief(error)} Your labels are saved."
                        self._changed.notify_all()

    def _next_inputs(self, done: Inputs | None) -> Inputs | None:
        """Wait for other inputs than those that are done, and return them. Return None once the fitter is closed."""
        with self._changed:
            self._changed.wait_for(lambda: self._is_closed or self._wanted is not done)
            return None if self._is_closed else self._wanted

    def _publish(self, fit: PileFit) -> None:
        with self._changed:
            self.fit = fit
            self.fits += 1
            self._changed.notify_all()

    def _fitted(self, inputs: Inputs) -> PileFit:
        """Fit the model to `inputs`. The unlabelled `Pile` is reused while the photos and classes stay the same."""
        if len(inputs.images.paths) < 2:
            raise FewShotError("The folder has fewer than two readable photos.")
        known = self._unlabelled
        if known is None or known[0] is not inputs.images or known[1].classes != inputs.classes:
            known = self._unlabelled = (inputs.images, inputs.images.pile(inputs.classes))
        pile = known[1].copy()
        photos = len(inputs.images.paths)
        if inputs.images.start is not None:
            earlier = inputs.images.start.labels(inputs.earlier_names)
            pile.label([photos + row for row in earlier], list(earlier.values()))
            pile.skip([row for row in range(photos, len(pile)) if row - photos not in earlier])
        pile.label(list(inputs.labels), list(inputs.labels.values()), suggested=list(inputs.suggested))
        pile.skip(list(inputs.skipped))
        for name, rows in inputs.ruled_out.items():
            pile.rule_out(list(rows), name)
        if len(inputs.classes) < 2:
            return PileFit(inputs, pile, None, {})
        suspects = {row: (name, probability) for row, name, probability in pile.rare_suspects() if row < photos}
        return PileFit(inputs, pile, pile.predict_proba()[:photos], suspects)


def _estimated(fit: PileFit) -> Estimate:
    if fit.probabilities is None:
        return Estimate(fit.inputs)
    photos = len(fit.probabilities)
    shares = fit.pile.estimate_shares(uncounted=range(photos, len(fit.pile)))
    if len(fit.inputs.labels) == photos:
        return Estimate(fit.inputs, shares=shares)
    return Estimate(fit.inputs, fit.pile.accuracy_interval(), fit.pile.stopped_helping(), shares)
