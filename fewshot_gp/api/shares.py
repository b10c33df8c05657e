"""`Shares`: how common each class is among some images. Also, the shares that a user knows already."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from fewshot_gp.calibration.shares import UNKNOWN, Reliability, estimate, labels_needed
from fewshot_gp.errors import FewShotError, listing, suggestion

_ROUNDING = 0.011


@dataclass(frozen=True)
class Shares:
    """Each class's share of some images, with a 90% interval that includes the model's own error.

    The arrays are in the order of the `classes`.

    Attributes:
        classes: The classes.
        shares: The estimated shares, which sum to 1, [C].
        low: The lower end of each share's interval, [C].
        high: The upper end, [C].
        images: The number of images.
        labelled: The number of them whose class was given.

    Examples:
        ```python
        found = model.estimate_shares("field")
        for name, low, high in zip(found.classes, found.low, found.high):
            print(f"{name}: {low:.0%} to {high:.0%}")
        ```
    """

    classes: list[Any]
    shares: np.ndarray
    low: np.ndarray
    high: np.ndarray
    images: int
    labelled: int
    _probabilities: np.ndarray = field(repr=False)
    _reliability: Reliability = field(repr=False)
    _labels: np.ndarray = field(repr=False)

    @classmethod
    def of(
        cls,
        classes: Sequence[Any],
        probabilities: np.ndarray,
        reliability: Reliability,
        labels: Mapping[int, Any],
        others: np.ndarray | None = None,
    ) -> Self:
        """Estimate the shares.

        Args:
            classes: The C classes.
            probabilities: The model's probabilities for M images, [M, C].
            reliability: What the held-out images say of the model.
            labels: The classes of a random sample of those images, by their rows.
            others: Each class's number of further images, whose labels are known but are no random sample, [C].
        """
        numbers = np.full(len(probabilities), UNKNOWN)
        for row, label in labels.items():
            if not 0 <= row < len(numbers):
                raise FewShotError(f"There is a label for row {row}, but the rows are 0 to {len(numbers) - 1:,}.")
            numbers[row] = _position(label, classes)
        others = np.zeros(len(classes), int) if others is None else others
        images = len(numbers) + int(others.sum())
        if not images:
            raise FewShotError("There is no readable image to count.")
        parts = estimate(probabilities, reliability, numbers) if len(numbers) else np.zeros((3, len(classes)))
        shares, low, high = ((len(numbers) * part + others) / images for part in parts)
        labelled = len(labels) + int(others.sum())
        return cls(list(classes), shares, low, high, images, labelled, probabilities, reliability, numbers)

    def labels_needed(self, width: float) -> int:
        """Estimate how many more labels of random images would make every interval at most this wide.

        Args:
            width: The difference between an interval's ends, such as 0.1 for ±5 points.

        Returns:
            The number of labels. It takes more if the model does worse on these images than it expects to.
        """
        if not 0 < width < 1:
            raise FewShotError(f"width must be a fraction between 0 and 1, such as 0.1, but it is {width}.")
        if (self.high - self.low).max() <= width:
            return 0
        return labels_needed(
            self._probabilities, self._reliability, self._labels, width * self.images / len(self._labels)
        )


def as_shares(shares: Any, classes: Sequence[Any]) -> Tensor:
    """Check the class shares that a user gives, and return them as fractions that sum to 1, [C].

    Args:
        shares: A number for each class, in their order or by name, on any scale. If a mapping leaves classes out, its
            numbers are fractions, and those classes share the rest equally.
        classes: The model's classes.
    """
    if isinstance(shares, Shares):
        shares = dict(zip(shares.classes, shares.shares, strict=True))
    try:
        given = dict(enumerate(shares)) if not isinstance(shares, Mapping) else shares
        values = np.array(list(given.values()), float)
    except (TypeError, ValueError) as error:
        raise FewShotError('shares must give classes numbers, as in {"healthy": 0.8, "rust": 0.2}.') from error
    if not isinstance(shares, Mapping) and values.shape != (len(classes),):
        raise FewShotError(f"There are {len(classes)} classes, but {len(values)} shares.")
    if not (np.isfinite(values).all() and (values >= 0).all()):
        raise FewShotError(f"A share must be 0 or more, but they are {listing(values.tolist())}.")
    rest = 1 - values.sum()
    missing = len(classes) - len(values)
    if missing and rest < -_ROUNDING:
        raise FewShotError(
            "The shares add up to more than 1. Give fractions, such as 0.8, or a number for every class."
        )
    found = np.full(len(classes), max(rest, 0) / max(missing, 1))
    found[[_position(name, classes) for name in shares] if isinstance(shares, Mapping) else slice(None)] = values
    if not found.any():
        raise FewShotError("The shares are all 0.")
    return torch.tensor(found / found.sum())


def _position(label: Any, classes: Sequence[Any]) -> int:
    if label not in classes:
        names = [str(name) for name in classes]
        raise FewShotError(
            f"{label!r} is none of the model's classes: {listing(names)}.{suggestion(str(label), names)}"
        )
    return list(classes).index(label)
