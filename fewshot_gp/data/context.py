"""Where data lies and how it is read: what the DataModules and `ImageClassifier` have in common."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from fewshot_gp._util import ranks
from fewshot_gp._util.files import default_cache_dir
from fewshot_gp.data.features.encoding import CachedEncoder
from fewshot_gp.data.features.networks import Networks
from fewshot_gp.data.own.images import OwnImages
from fewshot_gp.data.own.screening import Screen
from fewshot_gp.encoders.settings import EncodingSettings, Precision, require_precision, settle
from fewshot_gp.errors import require_at_least


class DataContext:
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
        networks: The frozen encoders, if they are to be kept for later.
        encoding: Once loaded: how images went through frozen encoders.
        fitted_encoding: That of a saved model which is to be tested or added to.
    """

    outliers: Mapping[str, Path | str] = {}
    own: OwnImages | None = None
    networks: Networks | None = None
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
        require_precision(precision, "data.precision")
        self.root = Path(root).expanduser()
        self.cache_dir = Path(cache_dir).expanduser() if cache_dir else default_cache_dir()
        self.download, self.seed, self.precision, self.reduce_jpegs = download, seed, precision, reduce_jpegs
        self.workers = torch.get_num_threads() if num_workers is None else max(1, num_workers)
        self.screen = Screen(self.cache_dir, self.workers, skip_unreadable, "--data.skip_unreadable true")

    def cached_encoders(self, names: Sequence[str], device: torch.device, batch_size: int) -> list[CachedEncoder]:
        """The frozen encoders, loaded. It settles `encoding`, as the first process has it."""
        as_published = self.reduce_jpegs is None and self.own is None and self.fitted_encoding is None
        own = settle(device, self.precision, False if as_published else self.reduce_jpegs, self.fitted_encoding)
        self.encoding = ranks.exchange(own)[0]
        loaded = (self.networks or Networks(names, self.cache_dir, self.download)).load(text=True)
        options = self.cache_dir, device, batch_size, self.workers, self.encoding
        return [CachedEncoder(name, encoder, *options) for name, encoder in zip(names, loaded, strict=True)]
