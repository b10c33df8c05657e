"""What both DataModules share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from pytorch_lightning import LightningDataModule

from fewshot_gp._util import ranks
from fewshot_gp._util.files import default_cache_dir
from fewshot_gp.data.features.encoding import CachedEncoder
from fewshot_gp.data.own.images import Finding, OwnImages
from fewshot_gp.data.own.screening import Screen
from fewshot_gp.encoders.images import ImageRef
from fewshot_gp.encoders.registry import load_encoder
from fewshot_gp.encoders.settings import EncodingSettings, Precision, require_precision, settle
from fewshot_gp.errors import require_at_least


class Batches:
    """A data loader that builds each of `count` batches from its number. The data is in memory, or mapped."""

    def __init__(self, count: int, build: Callable[[int], Any]) -> None:
        self.count, self.build = count, build

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[Any]:
        return map(self.build, range(self.count))

    def __add__(self, other: "Batches") -> "Batches":
        return Batches(len(self) + len(other), lambda n: self.build(n) if n < len(self) else other.build(n - len(self)))

    def own_share(self) -> "Batches":
        """This process's batches. Lightning needs as many in each, so the last may be None, and never a repeat."""
        numbers = range(ranks.rank(), len(self), ranks.count())
        return Batches(math.ceil(len(self) / ranks.count()), lambda n: self.build(numbers[n]) if numbers[n:] else None)


class Answer(NamedTuple):
    """One test image for people: the image if it is at hand, what it is called, its class, and the predicted class."""

    image: ImageRef | None
    name: str
    label: str
    predicted: str


class FewShotData(LightningDataModule, ABC):
    """Where the data lies, and the seed that splits it.

    Args:
        root: The folder that holds data sets under their usual names.
        cache_dir: The cache of features and decoded images. By default, fewshot_gp in the user's cache folder.
        download: Whether to download a missing data set.
        num_workers: Threads that read images. By default, as many as torch uses.
        seed: Decides splits and episodes.
        skip_unreadable: Leave out those of your own images that cannot be read, instead of stopping.
        precision: Of frozen encoders. By default the fastest that the hardware has, or a saved model's own.
        reduce_jpegs: Decode large JPEGs for them at a reduced size. By default your own images, and no benchmark's.

    Attributes:
        outliers: The path or data set of each set of outliers, by the name of its stage.
        own: The user's own images, if they are the data.
        has_test: Once loaded: whether there is anything to measure the model on.
        encoding: Once loaded: how images went through frozen encoders.
        fitted_encoding: That of a saved model which is to be tested.
    """

    outliers: dict[str, Path | str]
    own: OwnImages | None = None
    has_test = True
    encoding = EncodingSettings()
    fitted_encoding: EncodingSettings | None = None

    def __init__(
        self,
        root: str = "data",
        cache_dir: str | None = None,
        download: bool = True,
        num_workers: int | None = None,
        seed: int = 0,
        skip_unreadable: bool = False,
        precision: Precision | None = None,
        reduce_jpegs: bool | None = None,
    ) -> None:
        super().__init__()
        require_at_least(0, "data", num_workers=num_workers or 0)
        self.root = Path(root).expanduser()
        self.cache_dir = Path(cache_dir).expanduser() if cache_dir else default_cache_dir()
        self.download, self.seed = download, seed
        self.workers = torch.get_num_threads() if num_workers is None else max(1, num_workers)
        self.screen = Screen(self.cache_dir, self.workers, skip_unreadable, "--data.skip_unreadable true")
        require_precision(precision, "data.precision")
        self.precision, self.reduce_jpegs, self._loaded = precision, reduce_jpegs, False

    def cached_encoders(self, names: Sequence[str], device: torch.device, batch_size: int) -> list[CachedEncoder]:
        """The frozen encoders, loaded. It settles `encoding`, as the first process has it."""
        as_published = self.reduce_jpegs is None and self.own is None and self.fitted_encoding is None
        own = settle(device, self.precision, False if as_published else self.reduce_jpegs, self.fitted_encoding)
        self.encoding = ranks.exchange(own)[0]
        options = self.cache_dir, device, batch_size, self.workers, self.encoding
        return [CachedEncoder(name, load_encoder(name, self.cache_dir, self.download), *options) for name in names]

    def content(self) -> str | None:
        """A digest of the user's own data. It stands for their paths in a run's identity, since they edit it."""
        return None if self.own is None else self.own.content()

    def findings(self, suspects: list[list[float]]) -> list[Finding] | None:
        """What to look at among the user's own images. `suspects` are rows of `ConfidentMistakes` in training."""
        return None if self.own is None else self.own.screened.duplicates

    def test_notes(self) -> dict[str, float]:
        """What `metrics.json` must say of how its figures were had."""
        return {}

    def load(self, device: torch.device | str = "cpu") -> None:
        """Find and check the data, then decode or encode it on `device`. Later calls do nothing."""
        if not self._loaded:
            self._load(torch.device(device))
            self._loaded = True

    def setup(self, stage: str) -> None:
        if self.trainer is None:
            self.load()
        elif not hasattr(self.trainer.lightning_module, "declare_needs"):  # A method first says what to load.
            self.load(self.trainer.strategy.root_device)

    @abstractmethod
    def fetch(self) -> None:
        """Download whatever `load` would, and do none of its other work."""

    @abstractmethod
    def _load(self, device: torch.device) -> None: ...

    @abstractmethod
    def describe(self) -> str:
        """The task in a few words, once loaded."""

    @abstractmethod
    def task(self) -> dict[str, Any]:
        """After the test: what a published figure must have in common with this run's."""

    @abstractmethod
    def answer(self, item: int, position: int, predicted: int) -> Answer:
        """The prediction in row `position` of a test item."""
