"""What both DataModules share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import LightningDataModule

from fewshot_gp.errors import require_at_least
from fewshot_gp.files import default_cache_dir


class Batches:
    """A data loader that builds each of `count` batches from its number. The data is in memory, or mapped."""

    def __init__(self, count: int, build: Callable[[int], Any]) -> None:
        self.count, self.build = count, build

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[Any]:
        return map(self.build, range(self.count))


class FewShotData(LightningDataModule, ABC):
    """Where the data lies, and the seed that splits it.

    Args:
        root: The folder that holds data sets under their usual names.
        cache_dir: The cache of features and decoded images. By default, fewshot_gp in the user's cache folder.
        download: Whether to download a missing data set.
        num_workers: Threads that read images. By default, as many as torch uses.
        seed: Decides splits and episodes.
    """

    def __init__(
        self,
        root: str = "data",
        cache_dir: str | None = None,
        download: bool = True,
        num_workers: int | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__()
        require_at_least(0, "data", num_workers=num_workers or 0)
        self.root = Path(root).expanduser()
        self.cache_dir = Path(cache_dir).expanduser() if cache_dir else default_cache_dir()
        self.download, self.seed = download, seed
        self.workers = torch.get_num_threads() if num_workers is None else max(1, num_workers)
        self._loaded = False

    def load(self, device: torch.device | str = "cpu") -> None:
        """Find and check the data, then decode or encode it on `device`. Later calls do nothing."""
        if not self._loaded:
            self._load(torch.device(device))
            self._loaded = True

    def setup(self, stage: str) -> None:
        self.load("cpu" if self.trainer is None else self.trainer.strategy.root_device)

    @abstractmethod
    def _load(self, device: torch.device) -> None: ...

    @abstractmethod
    def describe(self) -> str:
        """The task in a few words, once loaded."""
