"""Classifying and labelling a fixed set of images, of which few or none have labels, from their features."""

import copy
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fewshot_gp.api.estimator import GPEnsembleClassifier, named_arrays, named_views, prior_in_order
from fewshot_gp.api.shares import Shares
from fewshot_gp.calibration.decisions import LEAST_CONFIDENCE
from fewshot_gp.calibration.shares import Reliability
from fewshot_gp.errors import FewShotError, listing
from fewshot_gp.models.ensemble.named import with_unscored_classes
from fewshot_gp.models.inputs import as_features, as_labels, as_matrix, as_views
from fewshot_gp.models.pile.accuracy import accuracy_interval
from fewshot_gp.models.pile.alone import Roles, labelled
from fewshot_gp.models.pile.history import History
from fewshot_gp.models.pile.plateau import stopped_helping
from fewshot_gp.models.pile.rare import NO_CLASS
from fewshot_gp.models.pile.state import PileState, Workspace
from fewshot_gp.models.pile.suggesting import suggest
from fewshot_gp.models.pile.together import UNLABELLED
from fewshot_gp.records import Features


class Pile:
    """A fixed set of images that are classified together, and labelled a few at a time.

    Each image is a row of features, and is known by its row number. Predictions use the unlabelled rows as well as the
    labelled ones. Results are NumPy arrays. In shapes, M counts rows, D features and C classes.

    Args:
        features: One [M, D] array or tensor, or a list with one for each encoder. They are not copied.
        prior: Zero-shot scores [M, C], as cosines or logits, with columns in the order of `classes`.
        classes: The names of the classes that are known so far. By default the prior's column names or numbers.
        middle_layers: The positions in `features` of any arrays that come from an encoder's middle layers (`layers:`).
        text_encoders: The positions in `features` of any arrays from a CLIP, those of its middle layers included. A
            CLIP's middle layers are calibrated differently at one shot.
        device: Where to compute.
        random_state: Seeds the random picks among the suggestions.
        row_names: A name for each row, such as its file's. A later pile with more or fewer rows then draws the same
            random picks, so that the labels of those still narrow the accuracy's interval.
        views: A function from a list of labelled rows' numbers to the features of those images' views, in the form
            that `GPEnsembleClassifier.fit` takes them. It is called again for every fit.

    Attributes:
        classes: The classes' names, in the order of every result's columns. A class that a label adds comes last.

    Examples:
        >>> import numpy as np
        >>> from fewshot_gp import Pile
        >>> random = np.random.default_rng(0)
        >>> features = random.normal(size=(2, 16)).repeat(20, axis=0) + 0.5 * random.normal(size=(40, 16))
        >>> truth = np.repeat(["cat", "dog"], 20)
        >>> pile = Pile(features, classes=["cat", "dog"])
        >>> rows = pile.suggest(4)
        >>> pile.label(rows, truth[rows])
        >>> pile.predict()[[0, 39]].tolist()
        ['cat', 'dog']
    """

    def __init__(
        self,
        features: Any,
        prior: Any = None,
        classes: Iterable[Any] | None = None,
        *,
        middle_layers: Sequence[int] = (),
        text_encoders: Sequence[int] = (),
        device: str = "cpu",
        random_state: int = 0,
        row_names: Iterable[Any] | None = None,
        views: Callable[[list[int]], Any] | None = None,
    ) -> None:
        if isinstance(classes, str):
            raise FewShotError('classes must be a list of names, such as ["cat", "dog"].')
        if classes is None:
            classes = () if prior is None else getattr(prior, "columns", range(as_matrix(prior, "The prior").shape[1]))
        self.classes: list[Any] = as_labels(list(classes)).tolist()
        twice = sorted({name for name in self.classes if self.classes.count(name) > 1})
        if twice:
            raise FewShotError(f"classes names {listing(twice)} twice. Keep one of each.")
        rows = as_features(named_arrays(features), prior_in_order(prior, self.classes), len(self.classes))
        self._features = rows.to(torch.device(device))
        self._device = device
        names = None if row_names is None else [str(name) for name in row_names]
        checked_views = None if views is None else partial(_checked_views, views, rows)
        roles = Roles(middle_layers, text_encoders)
        self._workspace = Workspace(self._features, len(self.classes), random_state, roles, names, checked_views)
        self._labels = torch.full((rows.rows,), UNLABELLED, device=device)
        self._ruled_out: frozenset[tuple[int, int]] = frozenset()
        self._history = History()
        self._latest_batch: list[int] = []
        self._known: PileState | None = None

    def __len__(self) -> int:
        """Return the number of rows, with or without a label."""
        return len(self._labels)

    @property
    def labels(self) -> dict[int, Any]:
        """The label of each labelled row by its number, in the order in which the labels were given."""
        rows = list(self._history.labelled)
        return {row: self.classes[n] for row, n in zip(rows, self._labels[rows].tolist(), strict=True)}

    def label(self, rows: Any, labels: Any, suggested: Any = ()) -> None:
        """Give rows their labels, in place of any earlier ones.

        Args:
            rows: One row's number, or several.
            labels: One label for all of them, or one each. A label outside `classes` adds a class.
            suggested: When restoring earlier work, those of the rows that `suggest` gave then. The accuracy's interval
                is narrower for these than for rows that a person picked. This pile remembers its own suggestions.
        """
        numbers = self._rows(rows)
        restored = self._rows(suggested)
        names = as_labels([labels] * len(numbers) if np.ndim(labels) == 0 else labels).tolist()
        if len(names) != len(numbers):
            raise FewShotError(f"There are {len(numbers):,} rows, but {len(names):,} labels.")
        if len({isinstance(name, str) for name in (*self.classes, *names)}) > 1:
            raise FewShotError(f"The labels and the classes ({listing(self.classes, 3)}) mix strings and numbers.")
        given = dict(zip(numbers, names, strict=True))
        if len(given) < len({*zip(numbers, names, strict=True)}):
            raise FewShotError("A row is given twice, with two labels. An image has one class.")
        self.unlabel(numbers)
        self.classes += [name for name in dict.fromkeys(names) if name not in self.classes]
        position = {name: number for number, name in enumerate(self.classes)}
        self._labels[list(given)] = self._labels.new_tensor([position[name] for name in given.values()])
        # Suggestions that come before the last one labelled were seen, and count as passed over.
        reached = max((place for place, row in enumerate(self._latest_batch) if row in given), default=0)
        history = self._history
        self._history = replace(
            history,
            labelled=(*history.labelled, *given),
            suggested=history.suggested.union(restored),
            passed_over=history.passed_over.union(self._latest_batch[:reached]),
        )

    def unlabel(self, rows: Any) -> None:
        """Take back the rows' labels, any skipping of them, and any classes that were ruled out for them.

        Args:
            rows: One row's number, or several.
        """
        gone = set(self._rows(rows))
        self._labels[list(gone)] = UNLABELLED
        self._ruled_out = frozenset((row, column) for row, column in self._ruled_out if row not in gone)
        self._known = None
        history = self._history
        self._history = replace(
            history,
            labelled=tuple(row for row in history.labelled if row not in gone),
            skipped=history.skipped - gone,
            passed_over=history.passed_over - gone,
        )

    def rule_out(self, rows: Any, label: Any) -> None:
        """Record that rows are not of a class, without saying which class they are of.

        Args:
            rows: One row's number, or several.
            label: The class to rule out, which must be in `classes`.
        """
        if label not in self.classes:
            raise FewShotError(f"{label!r} is none of the pile's classes, which are {listing(self.classes)}.")
        column = self.classes.index(label)
        self._ruled_out |= {(row, column) for row in self._rows(rows)}
        self._known = None

    def skip(self, rows: Any) -> None:
        """Stop suggesting rows.

        They may be of no known class, so skipping lowers the low end of `accuracy_interval`.

        Args:
            rows: One row's number, or several.
        """
        self._history = replace(self._history, skipped=self._history.skipped.union(self._rows(rows)))

    def suggest(self, count: int = 10, pending: Any = ()) -> np.ndarray:
        """Choose the rows to label next.

        Typical rows come at first, then doubtful ones and any that may be of a rare class. Once there are a few labels
        for each class, some are random, to test the accuracy.

        Args:
            count: How many rows to choose.
            pending: Rows that are about to be labelled. They are not suggested, and similar rows are avoided.

        Returns:
            The rows' numbers. There are fewer than `count` if fewer are left.
        """
        if count < 0:
            raise FewShotError(f"count must be at least 0, but it is {count}.")
        rows = suggest(self._state(), self._history, count, self._rows(pending))
        self._latest_batch = rows
        self._history = replace(self._history, suggested=self._history.suggested.union(rows))
        return np.array(rows, dtype=np.int64)

    def predict_proba(self) -> np.ndarray:
        """Predict class probabilities for all rows, judged together.

        Returns:
            The probabilities, [M, C], with columns in the order of `classes`. A labelled row has 1 for its label.
        """
        probabilities = self._judged().together.double()
        return (probabilities / probabilities.sum(1, keepdim=True)).cpu().numpy()

    def predict(self) -> np.ndarray:
        """Predict the label of every row.

        Returns:
            Each row's likeliest class, [M]. A labelled row keeps its label.
        """
        return np.asarray(self.classes)[self.predict_proba().argmax(1)]

    def predict_abstain(self) -> np.ndarray:
        """Mark the rows that a person should look at, because their predicted label is not reliable.

        A row is marked if its label is more likely wrong than right. It is also marked if it is given a common class
        that has a probability below 0.5 when the row is judged alone, while its likeliest other class is rare. That
        includes the `rare_suspects`.

        Returns:
            A mask [M] that is True for those rows.
        """
        state = self._judged()
        confidence, given = state.together.max(1)
        is_unsure_alone = state.alone.gather(1, given[:, None])[:, 0] < LEAST_CONFIDENCE
        may_be_rare = is_unsure_alone & (state.rare_rivals != NO_CLASS)
        return ((confidence < LEAST_CONFIDENCE) | may_be_rare).cpu().numpy()

    def rare_suspects(self) -> list[tuple[int, Any, float]]:
        """Find the rows that `predict` gives a common class, though their own evidence points to a rare one.

        Returns:
            For each such row, its number, the rare class, and that class's probability when the row is judged alone.
            The highest probability comes first.
        """
        state = self._judged()
        confidence, columns = state.alone[state.rare_suspects].max(1)
        names = [self.classes[column] for column in columns.tolist()]
        return list(zip(state.rare_suspects.tolist(), names, confidence.tolist(), strict=True))

    @property
    def calibrated(self) -> bool:
        """Whether every class has a labelled row. Until then, nothing has tested the probabilities on these images."""
        return self._state().calibrated

    def accuracy_interval(self) -> tuple[float, float]:
        """Estimate the share of the unlabelled rows that `predict` gets right.

        Returns:
            A 90% interval `(low, high)`, as fractions.
        """
        return accuracy_interval(self._judged(), self._history)

    def estimate_shares(self, random: Any = (), uncounted: Any = ()) -> Shares:
        """Estimate each class's share of the whole pile, with intervals that include the model's own error.

        Args:
            random: Labelled rows that you drew at random. The model is fitted without them, and they correct its
                errors. The random ones among the pile's own suggestions are used in that way too.
            uncounted: Rows that only help the model, such as labelled images from elsewhere.

        Returns:
            The shares and their 90% intervals, in the order of `classes`.
        """
        state, history = self._judged(), self._history
        labels = self.labels
        given = self._rows(random)
        if unlabelled := [row for row in given if row not in labels]:
            raise FewShotError(f"The random rows {listing(unlabelled)} have no label. Label them first.")
        suggested = [row for row in history.random_sample(self._workspace.random_order) if row in labels]
        is_counted = torch.ones_like(self._labels, dtype=torch.bool)
        is_counted[self._rows(uncounted)] = False
        # Leaving out over a quarter of the labels would weaken the model more than they help.
        sample = list(dict.fromkeys([*given, *suggested[: len(labels) // 4]]))
        state = state.without(sample)
        probabilities = state.alone[state.rest & is_counted].double().cpu().numpy()
        fitted = state.labels[~state.rest].bincount(minlength=state.classes).cpu().numpy()
        error = 1 - probabilities.max(1).mean() if len(probabilities) else 0
        # As in the ensemble's folds, every class counts alike, so the small ones decide how much is known.
        rows = len(fitted) ** 2 / (1 / fitted).sum() - len(fitted) if fitted.all() else 0
        position = (state.rest & is_counted).cumsum(0) - 1
        known = {int(position[row]): labels[row] for row in sample if is_counted[row]}
        counted = state.labels[~state.rest & is_counted].bincount(minlength=state.classes).cpu().numpy()
        return Shares.of(self.classes, probabilities, Reliability(float(error), 2 + rows), known, counted)

    def stopped_helping(self) -> bool:
        """Tell whether more labels have stopped improving the predictions.

        Returns:
            True if the last third of the suggested labels gained less than an estimated percentage point of accuracy
            on the unlabelled rows. False otherwise, and while too few suggestions have been answered to tell.
        """
        return stopped_helping(self._judged(), self._history)

    def doubted(self) -> list[tuple[int, Any, float]]:
        """Find the labels that look wrong, by testing each with a model that was fitted without it.

        Returns:
            For each such label, the row's number, the class that the model gives it, and that class's probability.
            The label that is likeliest to be wrong comes first.
        """
        return [(row, self.classes[label], probability) for row, label, probability in self._judged().doubted]

    def classifier(self) -> GPEnsembleClassifier:
        """Fit a classifier on the labelled rows, to use on images outside the pile.

        Returns:
            A fitted `GPEnsembleClassifier`, whose `classes_` are the pile's `classes` in the same order.
        """
        state = self._judged()
        prior = self._features.prior
        roles = self._workspace.roles
        classifier = GPEnsembleClassifier(
            middle_layers=list(roles.middle_layers) or None,
            text_encoders=list(roles.text_encoders) or None,
            device=self._device,
        )
        return classifier.fitted_on(
            labelled(state.features, state.labels, state.classes, self._workspace.views),
            self.classes,
            state.usual_scale,
            None if prior is None else prior.shape[1],
        )

    def copy(self) -> "Pile":
        """Copy the pile, so that the copy's labels can change without affecting this one.

        Returns:
            A pile with the same labels, which shares the features and the computations that need no labels.
        """
        other = copy.copy(self)
        other.classes = list(self.classes)
        other._labels = self._labels.clone()
        return other

    def with_classes(self, classes: Iterable[Any], prior: Any = None) -> "Pile":
        """Make a pile of the same rows with other classes, and no labels.

        Args:
            classes: The names of the new classes.
            prior: Zero-shot scores [M, C] for them, or None.

        Returns:
            The new pile, which shares the features and the computations that need no labels.
        """
        other = Pile(list(self._features.encoded), prior, classes, device=self._device)
        other._workspace = self._workspace
        return other

    def _state(self) -> PileState:
        if self._known is None:
            features = with_unscored_classes(self._features, len(self.classes))
            self._known = PileState(self._workspace, features, self._labels.clone(), len(self.classes), self._ruled_out)
        return self._known

    def _judged(self) -> PileState:
        """Return the current state, or raise a `FewShotError` if there are fewer than two classes to choose between."""
        if len(self.classes) < 2:
            raise FewShotError("The pile has fewer than two classes. Name two or more, or label rows of them.")
        return self._state()

    def _rows(self, rows: Any) -> list[int]:
        """Convert one row number, or several, to a list, after checking that the pile has those rows."""
        numbers = np.atleast_1d(rows.cpu() if isinstance(rows, Tensor) else rows)
        if numbers.ndim != 1 or (numbers.size and numbers.dtype.kind not in "iu"):
            raise FewShotError(
                f"rows must be a list of row numbers, not {numbers.dtype} of the shape {[*numbers.shape]}."
            )
        if outside := [row for row in numbers.tolist() if not 0 <= row < len(self)]:
            raise FewShotError(f"The pile has the rows 0 to {len(self) - 1:,}, and no row {listing(outside)}.")
        return numbers.astype(np.int64).tolist()


def _checked_views(views: Callable[[list[int]], Any], features: Features, rows: list[int]) -> tuple[Tensor, ...] | None:
    """Call a user's function for the `views` of some `rows`, and check the result against the pile's `features`."""
    return as_views(named_views(views(rows)), features.select(torch.tensor(rows)))
