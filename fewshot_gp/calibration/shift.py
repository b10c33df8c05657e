"""Noticing that a whole batch of images is unlike the training images."""

import math
from collections.abc import Iterable

from scipy.stats import betabinom

_FALSE_ALARMS = 0.05
_SMALLEST_BATCH = 10  # Fewer images speak for themselves, by their `uncertainty`.


class ShiftTest:
    """Tests whether too many of a batch's variances are among the highest of the held-out training images.

    With `n` held-out images a class, let `k` be half of `n`. The share of a class's new images that exceed the `k`-th
    highest variance of all classes is at most distributed as `Beta(k, n + 1 − k)`. The test allows for that much, so it
    raises at most 5% false alarms even if the batch is all of the class that varies most.

    Args:
        held_out: The number of independent held-out images. With 0, nothing is ever called shifted.
        classes: The number of classes.

    Attributes:
        images: The number of images so far.
        unfamiliar: The number of them above that variance.
    """

    def __init__(self, held_out: float, classes: int) -> None:
        self._held_out = held_out
        self._of_a_class = held_out / classes
        self._place = math.ceil(self._of_a_class / 2)
        self.images = 0
        self.unfamiliar = 0

    def add(self, uncertainties: Iterable[float]) -> None:
        """Count images, given by their `uncertainties`: the ranks of their variances, from 0 to 1."""
        for rank in uncertainties:
            self.images += 1
            self.unfamiliar += (1 - rank) * self._held_out < self._place - 0.5

    @property
    def is_shifted(self) -> bool:
        """Whether the images so far are unlike the training images."""
        if not self.unfamiliar or self.images < _SMALLEST_BATCH:
            return False
        others = self._of_a_class + 1 - self._place
        return bool(betabinom.sf(self.unfamiliar - 1, self.images, self._place, others) <= _FALSE_ALARMS)
