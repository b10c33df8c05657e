"""The GP ensemble as a scikit-learn classifier of precomputed image features."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.metrics import accuracy_score
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from fewshot_gp._util.seeding import balanced_subset
from fewshot_gp._util.text import lookalikes
from fewshot_gp.api.fitting import ENSEMBLE, Fit
from fewshot_gp.api.shares import Shares, as_shares
from fewshot_gp.calibration.decisions import HeldOut, Policy, with_shares
from fewshot_gp.calibration.groups import numbered
from fewshot_gp.calibration.shares import Reliability
from fewshot_gp.errors import FewShotError, listing
from fewshot_gp.models.ensemble.named import NamedClassesPredictor, with_unscored_classes
from fewshot_gp.models.ensemble.paper import Kernel, Lengths, Mean, Objective, PaperPredictor
from fewshot_gp.models.ensemble.predictor import ExactGPPredictor
from fewshot_gp.models.ensemble.recipes import RecipeName
from fewshot_gp.models.inputs import as_features, as_labels, as_views, require_alike, require_prior_as_in
from fewshot_gp.models.memory import ProblemSize, require_memory
from fewshot_gp.records import Examples, Features
from fewshot_gp.saved import SavedModel

log = logging.getLogger(__name__)


class GPEnsembleClassifier(ClassifierMixin, BaseEstimator):
    """A Gaussian-process (GP) classifier of frozen features, with calibrated probabilities and nothing to tune by hand.

    In every method, `X` is one array or tensor with a row for each image, or a list of them with one for each encoder.
    Rows need not be normalised. `prior` is optional zero-shot scores, with columns in the order of `classes_`. Give it
    for new rows if, and only if, it was given to `fit`. Results are NumPy arrays. In shapes, N counts training rows, M
    new rows, D features and C classes.

    Args:
        recipe: `default`, or `paper` for the published recipe, whose prior must be cosines.
        steps: The number of tuning steps. By default at most 30 of L-BFGS, or 100 of Adam for the paper's recipe.
        lr: Paper only: Adam's learning rate, 0.01 by default.
        mean: Paper only: the prior mean, `zero`, `constant` or `clip`. By default `clip` with a prior, else `zero`.
        kernel: The base kernel: `rbf` by default; or `laplacian`, `matern`, `cosine`, `polynomial`, or a plugin's.
        lengths: Paper only: `vector`, the default, learns a length for each feature, and `scalar` one for each encoder.
        objective: Paper only: the likelihood to tune on, `predictive` or `marginal`. By default `predictive`, if any
            row can be held out.
        middle_layers: The positions in `X` of any arrays that come from an encoder's middle layers (`layers:`).
        optional_encoders: The positions in `X` of arrays that are costly to compute. If held-out rows do as well
            without them and without `prior`, the model ignores their values. By default there are none.
        text_encoders: The positions in `X` of any arrays from a CLIP, those of its middle layers included. A
            CLIP's middle layers are calibrated differently at one shot.
        max_val_rows: A validation set with more rows than this is subsampled, evenly over classes.
        device: Where to compute.
        dtype: The type to compute in, `float32` or `float64`, whatever the input's type.
        random_state: Seeds the paper's initial lengths and that subsample. The default recipe draws nothing.

    Attributes:
        classes_: The sorted labels.
        feature_names_in_: The column names, if `X` was a DataFrame. Later ones must have them in the same order.
        n_features_in_: The number of features, summed over encoders.
        accuracy_interval_: `(low, high)`, a 90% interval for the class-balanced accuracy on new rows.
        n_independent_: The number of training rows, where each group or set of near copies counts once.

    Examples:
        >>> import numpy as np
        >>> from fewshot_gp import GPEnsembleClassifier
        >>> random = np.random.default_rng(0)
        >>> centres = random.normal(size=(2, 16))
        >>> features = centres.repeat(4, axis=0) + 0.5 * random.normal(size=(8, 16))
        >>> model = GPEnsembleClassifier().fit(features, ["cat"] * 4 + ["dog"] * 4)
        >>> model.predict(centres).tolist()
        ['cat', 'dog']
        >>> model.predict_proba(centres).shape
        (2, 2)
    """

    def __init__(
        self,
        recipe: RecipeName = "default",
        *,
        steps: int | None = None,
        lr: float | None = None,
        mean: Mean | None = None,
        kernel: Kernel | None = None,
        lengths: Lengths | None = None,
        objective: Objective | None = None,
        middle_layers: list[int] | None = None,
        optional_encoders: list[int] | None = None,
        text_encoders: list[int] | None = None,
        max_val_rows: int = 4096,
        device: str = "cpu",
        dtype: str = "float32",
        random_state: int | None = 0,
    ) -> None:
        self.recipe = recipe
        self.steps = steps
        self.lr = lr
        self.mean = mean
        self.kernel = kernel
        self.lengths = lengths
        self.objective = objective
        self.max_val_rows = max_val_rows
        self.device = device
        self.dtype = dtype
        self.random_state = random_state
        self.middle_layers = middle_layers
        self.optional_encoders = optional_encoders
        self.text_encoders = text_encoders

    def fit(
        self,
        X: Any,
        y: Any,
        prior: Any = None,
        validation: tuple[Any, ...] | None = None,
        groups: Any = None,
        views: Any = None,
    ) -> Self:
        """Tune the hyperparameters, condition the GP on the training rows, and calibrate its probabilities.

        Args:
            X: The training features, [N, D], or a list with one such array for each encoder.
            y: The labels, [N]: strings or whole numbers, of at least two classes.
            prior: Zero-shot scores, [N, C], with columns in the order of the sorted labels.
            validation: For the paper's recipe only, a validation set as `(X, y)` or `(X, y, prior)`.
            groups: A name for each row's group, such as its patient, [N]. The rows of a group are never split between
                folds, and nor are near copies. None or NaN puts a row in no group.
            views: The features of each training image zoomed in, and turned by 90 and by 180 degrees, as
                `fewshot-gp embed` writes them: [N, 3, D], or a list with such an array or None for each encoder. The
                default recipe learns from them which differences do not matter.

        Returns:
            This estimator, fitted.
        """
        seed = int(np.random.default_rng().integers(2**32)) if self.random_state is None else self.random_state
        fit = Fit.of_ensemble(self.get_params() | {"random_state": seed}, torch.device(self.device))
        labels = as_labels(y)
        classes = np.unique(labels)
        if len(classes) < 2:
            raise FewShotError(
                f"The labels hold {len(classes)} class ({listing(classes.tolist())}). Give at least two."
            )
        for warning in lookalikes(classes):
            log.warning(warning)
        train = _examples(classes, X, labels, prior)
        train = train._replace(views=as_views(named_views(views), train.features))
        columns = [_columns(table) for table in named_arrays(X).values()]
        if groups is not None:
            names = np.asarray(groups.cpu() if isinstance(groups, Tensor) else groups, dtype=object)
            if names.shape != labels.shape:
                raise FewShotError(f"groups must have one entry a row, {list(labels.shape)}, not {list(names.shape)}.")
            # Only NaN differs from itself, and it means that the row is in no group.
            train = train._replace(groups=numbered([None if name != name else name for name in names]))
        held_out = None
        if validation is not None:
            if self.recipe != "paper":
                raise FewShotError("The default recipe needs no validation set. Add those rows to the training set.")
            validation_arrays = named_arrays(validation[0])
            _require_columns(validation_arrays, columns)
            held_out = _examples(classes, *validation)
            require_alike(held_out.features, train.features, list(validation_arrays))
            require_prior_as_in(held_out.features, train.features)
            held_out = held_out.select(torch.tensor(balanced_subset(held_out.labels.tolist(), self.max_val_rows, seed)))
        fit.admit(ProblemSize.of(train, held_out))
        # A copy, since the model keeps its rows and the caller may reuse the arrays.
        predictor = fit.predictor(train.select(torch.arange(len(labels))), held_out)
        return self._fitted_as(SavedModel(ENSEMBLE, predictor, classes.tolist(), columns=columns), classes)

    def predict(self, X: Any, prior: Any = None, shares: Any = None) -> np.ndarray:
        """Predict the label of each row.

        Args:
            X: The features, [M, D], or a list with one such array for each encoder.
            prior: Zero-shot scores, [M, C], if the model was fitted with them.
            shares: The classes' shares among such rows, if you know them, as an array [C] or by class.

        Returns:
            Labels from `classes_`, [M].
        """
        if shares is not None:
            return self.classes_[self.predict_proba(X, prior, shares).argmax(1)]
        features = self._features(X, prior)
        return self.classes_[self._predictor.labels(features).cpu().numpy()]

    def predict_proba(self, X: Any, prior: Any = None, shares: Any = None) -> np.ndarray:
        """Predict calibrated class probabilities.

        Args:
            X: The features, [M, D], or a list with one such array for each encoder.
            prior: Zero-shot scores, [M, C], if the model was fitted with them.
            shares: The classes' shares among such rows, if you know them, as an array [C] or by class.

        Returns:
            The probabilities, [M, C], with columns in the order of `classes_`.
        """
        features = self._features(X, prior)
        probabilities, _ = self._allowing_for(shares, self._predictor.probabilities(features))
        return probabilities.cpu().numpy()

    def estimate_shares(self, X: Any, prior: Any = None, labels: Any = None) -> Shares:
        """Estimate each class's share of some rows, with intervals that include the model's own error.

        Args:
            X: The features, [M, D], or a list with one such array for each encoder.
            prior: Zero-shot scores, [M, C], if the model was fitted with them.
            labels: The labels of a random sample of the rows, as a mapping from row numbers to labels. They narrow the
                intervals, and make them hold even where the model is poor.

        Returns:
            The shares and their 90% intervals, in the order of `classes_`.
        """
        if labels is not None and not hasattr(labels, "items"):
            raise FewShotError('labels must map row numbers to labels, as in {17: "rust", 203: "healthy"}.')
        probabilities = self.predict_proba(X, prior)
        reliability = Reliability.of(self._predictor.held_out.accuracy, self.n_independent_)
        return Shares.of(self.classes_.tolist(), probabilities, reliability, {} if labels is None else dict(labels))

    def predict_mean(self, X: Any, prior: Any = None) -> np.ndarray:
        """Compute the GP's posterior mean, which is each class's score before calibration.

        Args:
            X: The features, [M, D], or a list with one such array for each encoder.
            prior: Zero-shot scores, [M, C], if the model was fitted with them.

        Returns:
            The means, [M, C], with columns in the order of `classes_`.
        """
        features = self._features(X, prior)
        return self._gp.mean(features).cpu().numpy()

    def predict_variance(self, X: Any) -> np.ndarray:
        """Compute the GP's posterior variance, which is larger for rows unlike any training row.

        Args:
            X: The features, [M, D], or a list with one such array for each encoder.

        Returns:
            The variances, [M]. All classes share them.
        """
        features = self._features(X, None)
        return self._gp.variance(features).cpu().numpy()

    def predict_uncertainty(self, X: Any) -> np.ndarray:
        """Rank each row's posterior variance among those of the held-out training rows.

        Args:
            X: The features, [M, D], or a list with one such array for each encoder.

        Returns:
            The share of held-out rows with a lower variance, from 0 to 1, [M]. Values near 1 mark unfamiliar rows.
        """
        features = self._features(X, None)
        reference = self._gp.held_out.variance
        if reference is None:
            raise FewShotError(
                "This model has no held-out variances to rank against. Fit it again with more than two rows, "
                "or use predict_variance."
            )
        return reference.rank(self._gp.variance(features)).cpu().numpy()

    def predict_set(self, X: Any, prior: Any = None, coverage: float | None = None, shares: Any = None) -> np.ndarray:
        """Predict a conformal set for each row: a set of classes that is likely to hold the true one.

        Args:
            X: The features, [M, D], or a list with one such array for each encoder.
            prior: Zero-shot scores, [M, C], if the model was fitted with them.
            coverage: The share of the sets that should hold the true class. By default 0.9, or a loaded model's own.
            shares: The classes' shares among such rows, if you know them, as an array [C] or by class.

        Returns:
            A mask [M, C] of the classes in each set. No set is empty.
        """
        features = self._features(X, prior)
        probabilities, held_out = self._allowing_for(shares, self._predictor.probabilities(features))
        policy = self.model_.policy if coverage is None else Policy(coverage=coverage)
        held_out.warn_unless_it_supports(policy.coverage)
        return held_out.sets(probabilities, policy.coverage).cpu().numpy()

    def predict_abstain(
        self, X: Any, prior: Any = None, rate: float | None = None, max_error: float | None = None, shares: Any = None
    ) -> np.ndarray:
        """Mark the rows that a person should look at, because the model's answer is not reliable.

        By default the model abstains on about 10% of rows: the 5% with the lowest confidence, and the 5% with the
        highest variance. It also abstains whenever its answer is more likely wrong than right.

        Args:
            X: The features, [M, D], or a list with one such array for each encoder.
            prior: Zero-shot scores, [M, C], if the model was fitted with them.
            rate: The share of held-out rows that the two thresholds refuse. By default 0.1, or a loaded model's own.
                With 0 and no `max_error`, the model never abstains.
            max_error: If given, the threshold on confidence is instead set so that at most this share of the answers
                is wrong, however common each class is.
            shares: The classes' shares among such rows, if you know them, as an array [C] or by class.

        Returns:
            A mask [M] that is True where the model abstains.
        """
        features = self._features(X, prior)
        policy = self.model_.policy.asked(None, rate, max_error)
        prediction = self._predictor.predict(features)
        probabilities, held_out = self._allowing_for(shares, prediction.probabilities)
        held_out.warn_unless_it_can_keep(policy.max_error)
        mask = held_out.abstains(probabilities, prediction.uncertainty, policy.abstain_rate, policy.max_error)
        return mask.cpu().numpy()

    def predict_covariance(self, X: Any) -> np.ndarray:
        """Compute the GP's posterior covariance among rows.

        Args:
            X: The features, [M, D], or a list with one such array for each encoder.

        Returns:
            The covariance matrix, [M, M]. All classes share it.
        """
        features = self._features(X, None)
        rows = features.rows
        labels = self._predictor.train.labels
        needed = 8 * rows * (3 * rows + 2 * len(labels))
        require_memory(
            needed, f"The covariance of {rows:,} rows", "Use fewer rows, or predict_variance.", labels.device
        )
        return self._gp.covariance(features).cpu().numpy()

    def score(self, X: Any, y: Any, sample_weight: Any = None, prior: Any = None) -> float:
        """Compute the accuracy on labelled rows.

        Args:
            X: The features, [M, D], or a list with one such array for each encoder.
            y: The true labels, [M].
            sample_weight: A weight for each row, [M]. By default they count equally.
            prior: Zero-shot scores, [M, C], if the model was fitted with them.

        Returns:
            The weighted share of the rows that `predict` gets right.
        """
        return float(accuracy_score(as_labels(y), self.predict(X, prior), sample_weight=sample_weight))

    def save(self, folder: str | Path, overwrite: bool = False) -> None:
        """Save the fitted model as JSON and safetensors, in the format of a training run's `model/` folder.

        Args:
            folder: The folder to write.
            overwrite: Whether to replace a model that is already there.
        """
        check_is_fitted(self)
        parameters = {key: np.asarray(value).tolist() for key, value in self.get_params().items() if key != "device"}
        replace(self.model_, parameters=parameters).save(folder, overwrite)

    @classmethod
    def load(cls, folder: str | Path, device: str = "cpu") -> Self:
        """Load a fitted model.

        Args:
            folder: A folder that `save` wrote, or the `model/` folder of a training run.
            device: Where to compute.

        Returns:
            The fitted estimator. If it comes from a run, its `classes_` are in the data set's order.
        """
        model = SavedModel.load(folder, device)
        if model.method != ENSEMBLE:
            raise FewShotError(f"{folder} holds a model of the method {model.method}, not a GP ensemble.")
        recipe: dict[str, Any] = {"recipe": "paper"} if isinstance(model.predictor, PaperPredictor) else {}
        return cls(**recipe | model.parameters, device=device)._fitted_as(model, np.asarray(model.classes))

    def fitted_on(self, train: Examples, classes: list[Any], usual_scale: float | None, scored: int | None) -> Self:
        """Fit on examples in which some classes may have no row, as `Pile.classifier` needs.

        Args:
            train: The labelled rows, already checked.
            classes: The label of each class number.
            usual_scale: The factor that turns the zero-shot scores into logits, or None without any.
            scored: How many of the first classes the user's prior has a column for, or None without a prior.

        Returns:
            This estimator, fitted.
        """
        predictor = Fit.of_ensemble(self.get_params(), torch.device(self.device)).predictor(train, None, usual_scale)
        return self._fitted_as(SavedModel(ENSEMBLE, predictor, [*classes], scored_classes=scored), np.asarray(classes))

    @property
    def _predictor(self) -> ExactGPPredictor | NamedClassesPredictor:
        assert isinstance(self.model_.predictor, ExactGPPredictor | NamedClassesPredictor)
        return self.model_.predictor

    @property
    def _gp(self) -> ExactGPPredictor:
        predictor = self._predictor
        if not isinstance(predictor, ExactGPPredictor):
            raise FewShotError(
                "Some of this model's classes have no labelled image, so it has no posterior mean or variance. "
                "Label at least one image of each class."
            )
        return predictor

    def _allowing_for(self, shares: Any, probabilities: Tensor) -> tuple[Tensor, HeldOut]:
        """Return the `probabilities`, and the results that set the thresholds, for any known class `shares`."""
        if shares is None:
            return probabilities, self._predictor.held_out
        known = as_shares(shares, self.classes_.tolist())
        return with_shares(probabilities, known), self._predictor.held_out.with_shares(known)

    def _fitted_as(self, model: SavedModel, classes: np.ndarray) -> Self:
        self.model_ = model
        self.classes_ = classes
        self.n_features_in_ = sum(x.shape[1] for x in self._predictor.train.features.encoded)
        self.__dict__.pop("feature_names_in_", None)
        if model.columns and all(model.columns):
            self.feature_names_in_ = np.array([name for names in model.columns for name in names or ()], dtype=object)
        self.accuracy_interval_ = self._predictor.held_out.accuracy_interval()
        self.n_independent_ = len(self._predictor.train.group_numbers().unique())
        return self

    def _features(self, X: Any, prior: Any) -> Features:
        """Convert new rows to features, after checking them against the training rows."""
        check_is_fitted(self)
        named = named_arrays(X)
        train = self._predictor.train.features
        _require_columns(named, self.model_.columns)
        classes = len(self.classes_)
        scored = self.model_.scored_classes
        # The prior of a pile's model may lack columns for the classes that labels added later.
        scored = scored if scored and np.shape(prior)[1:] == (scored,) else classes
        features = as_features(named, prior_in_order(prior, self.classes_[:scored]), scored)
        features = with_unscored_classes(features, classes)
        try:
            require_alike(features, train, list(named))
        except FewShotError as error:
            if len(named) > 1 or len(train.encoded) > 1:
                raise
            expected = f"{type(self).__name__} is expecting {self.n_features_in_} features as input"
            raise FewShotError(f"{error} X has {features.encoded[0].shape[1]} features, but {expected}.") from None
        return features


def named_arrays(X: Any) -> dict[str, Any]:
    """Split a user's features into one array for each encoder.

    Args:
        X: One array, or a list or tuple of them. A list of rows counts as one array.

    Returns:
        The arrays under the names that error messages use: "Encoder 0", "Encoder 1" and so on.
    """
    several = isinstance(X, list | tuple) and (not X or any(getattr(x, "ndim", 0) > 1 for x in X) or _depth(X) > 2)
    return {f"Encoder {position}": x for position, x in enumerate(X if several else [X])}


def named_views(views: Any) -> dict[str, Any]:
    """Split a user's `views` into an array or None for each encoder, under the names that error messages use."""
    each = views if isinstance(views, list | tuple) else [views]
    return {f"The array of encoder {position}'s views": x for position, x in enumerate(each)}


def _columns(table: Any) -> list[str] | None:
    """Return a DataFrame's column names, or None for any other table or for columns that are only numbered."""
    names = list(getattr(table, "columns", ()))
    return [*map(str, names)] if names and names != list(range(len(names))) else None


def _require_columns(named: dict[str, Any], fitted: Sequence[list[str] | None] | None) -> None:
    """Raise a `FewShotError` if a DataFrame's columns differ from those that the model was fitted on."""
    for (what, table), expected in zip(named.items(), fitted or (), strict=False):
        found = _columns(table) if expected else None
        if expected and found and found != expected:
            changes = {"lacks": sorted({*expected} - {*found}), "adds": sorted({*found} - {*expected})}
            how = " and ".join(f"{verb} {listing(names, 3)}" for verb, names in changes.items() if names)
            raise FewShotError(
                f"{what} does not have the columns that it had in training: it {how or 'has them in another order'}. "
                "Select them by the model's feature_names_in_."
            )


def prior_in_order(prior: Any, classes: Any) -> Any:
    """Put the columns of a user's zero-shot scores in the order of the classes, if they are named for classes.

    Args:
        prior: The scores, or None.
        classes: The classes' labels, in order.

    Returns:
        The reordered scores if `prior` is a DataFrame with the classes' names in another order. Otherwise `prior`.
    """
    names = _columns(prior)
    wanted = [*map(str, classes)]
    if not names or names == wanted or not {*names} & {*wanted}:
        return prior
    if sorted(names) != sorted(wanted):
        raise FewShotError(f"The prior's columns and the classes differ in {listing(sorted({*names} ^ {*wanted}))}.")
    return np.asarray(prior)[:, [names.index(name) for name in wanted]]


def _depth(nested: Any) -> int:
    """Return the number of dimensions of nested lists or arrays, following the first entry of each."""
    return 1 + _depth(nested[0]) if isinstance(nested, list | tuple) and nested else getattr(nested, "ndim", 0)


def _examples(classes: np.ndarray, X: Any, y: Any, prior: Any = None) -> Examples:
    labels = as_labels(y).tolist()
    column = {label: position for position, label in enumerate(classes.tolist())}
    if unknown := sorted(set(labels) - column.keys()):
        raise FewShotError(f"The validation labels {listing(unknown)} are not among the training labels.")
    features = as_features(named_arrays(X), prior_in_order(prior, classes), len(classes), len(labels))
    return Examples(features, torch.tensor([column[label] for label in labels]), len(classes))
