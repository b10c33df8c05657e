"""Features on disk, so that an image or a sentence is encoded once."""

import logging
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from fewshot_gp._util.files import atomic
from fewshot_gp.errors import brief

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
SHARD_ROWS = 1024


class FeatureCache:
    """One encoder's rows, keyed by the SHA-256 of what was encoded.

    The cache is a folder of shards, each holding `keys` (uint8 [N, 32]) and `features` ([N, D]). A shard has a
    name of its own, appears by a rename and never changes. So parallel runs need no lock, and a killed run keeps
    the shards that it finished.
    """

    def __init__(self, cache_dir: Path, fingerprint: str) -> None:
        self.folder = cache_dir / f"features-v{FORMAT_VERSION}" / fingerprint[:32]
        self._prefixes: dict[Path, np.ndarray] = {}
        self._index: _Index | None = None

    def get(self, keys: Iterable[bytes]) -> dict[bytes, Tensor]:
        """The row [D] of each key that is cached. Other writers' shards are looked for at first, and after a `put`."""
        wanted, found = list(keys), dict[bytes, Tensor]()
        index = self._index = self._index or self._read_index()
        if not wanted or not len(index.prefixes):
            return found
        prefixes = _prefixes(np.frombuffer(b"".join(wanted), np.uint8).reshape(len(wanted), -1))
        nearest = index.prefixes.searchsorted(prefixes).clip(max=len(index.prefixes) - 1)
        places = index.places[nearest[index.prefixes[nearest] == prefixes]]
        for number in np.unique(places[:, 0]):
            rows = torch.from_numpy(places[places[:, 0] == number, 1]).long()
            with _reading(index.shards[number]), safe_open(index.shards[number], framework="pt") as content:
                own = content.get_tensor("keys")[rows].numpy()
                found.update(zip((key.tobytes() for key in own), content.get_tensor("features")[rows], strict=True))
        return {key: found[key] for key in wanted if key in found}

    def put(self, keys: Sequence[bytes], features: Tensor) -> None:
        """Store N keys and their rows [N, D]."""
        packed = torch.tensor(np.frombuffer(b"".join(keys), dtype=np.uint8)).view(len(keys), -1)
        with atomic(self.folder / f"{uuid.uuid4().hex}.safetensors") as scratch:
            scratch.write_bytes(safetensors.torch.save({"keys": packed, "features": features.contiguous()}))
        self._index = None

    def _read_index(self) -> "_Index":
        for shard in set(self.folder.glob("*.safetensors")) - self._prefixes.keys():
            self._prefixes[shard] = np.empty(0, np.uint64)
            with _reading(shard), safe_open(shard, framework="np") as content:
                self._prefixes[shard] = _prefixes(content.get_tensor("keys"))
        shards = sorted(self._prefixes)
        counts = np.array([len(self._prefixes[shard]) for shard in shards], dtype=np.int64)
        prefixes = np.concatenate([np.empty(0, np.uint64), *(self._prefixes[shard] for shard in shards)])
        numbers = np.arange(len(shards)).repeat(counts)
        rows = np.arange(len(prefixes)) - (counts.cumsum() - counts)[numbers]
        order = prefixes.argsort(kind="stable")
        return _Index(shards, prefixes[order], np.stack([numbers, rows], 1)[order].astype(np.int32))


class _Index(NamedTuple):
    """Every key's first 8 bytes in rising order, [N], and its shard's number and row, [N, 2]: 16 bytes a row."""

    shards: list[Path]
    prefixes: np.ndarray
    places: np.ndarray


def _prefixes(keys: np.ndarray) -> np.ndarray:
    return keys[:, :8].copy().view(np.uint64)[:, 0]


@contextmanager
def _reading(shard: Path) -> Iterator[None]:
    """A shard that cannot be read counts as empty, so its rows are made again."""
    try:
        yield
    except SafetensorError as error:
        log.warning(f"The cache file {shard} is damaged ({brief(error)}), and was not used. It is safe to delete.")
    except OSError as error:
        log.warning(f"The cache file {shard} cannot be read ({brief(error)}), and was not used.")
