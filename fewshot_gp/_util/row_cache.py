"""Caching features on disk, so that an image or a sentence is encoded only once."""

import hashlib
import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from fewshot_gp._util.files import atomic, file_digest
from fewshot_gp.errors import brief

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
SHARD_ROWS = 1024
_CHECKED = "sha256-"
_SHARDS_LISTED_A_PUT = 16


class RowCache:
    """A disk cache of one encoder's feature vectors (rows), keyed by the SHA-256 of what was encoded.

    The cache is a folder of shards, each holding `keys` (uint8 [N, 32]) and `features` ([N, D]). A shard is named
    for its checksum, appears by a rename and never changes. So parallel runs need no lock, and a killed run keeps
    the shards that it finished. Those of release 0.1.0 have other names, and are checked for finite values alone.

    Args:
        cache_dir: The folder of all caches.
        fingerprint: The hash of whatever decides the rows. It names their folder.
        former: The hashes that earlier releases used for the same rows. Their folders are read, and never added to.
    """

    def __init__(self, cache_dir: Path, fingerprint: str, former: Iterable[str] = ()) -> None:
        root = cache_dir / f"features-v{FORMAT_VERSION}"
        self.folder = root / fingerprint[:32]
        self._folders = {self.folder, *(root / name[:32] for name in former)}
        self._shards: list[Path] = []
        self._numbers: dict[str, int] = {}  # The position in `_shards` of each file that is indexed.
        self._damaged: set[int] = set()
        self._runs: list[_Run] = []
        self._puts_until_listing = 0
        self._checked: set[Path] = set()

    def get(self, keys: Iterable[bytes]) -> dict[bytes, Tensor]:
        """Look up cached rows.

        Shards that other processes have written are noticed on the first call, and again after some calls of `put`.

        Args:
            keys: The SHA-256 of each image or sentence.

        Returns:
            The row [D] of each key that is in the cache.
        """
        wanted = list(keys)
        found: dict[bytes, Tensor] = {}
        if self._puts_until_listing <= 0:
            self._index_new_shards()
        if not wanted or not self._runs:
            return found
        prefixes = _prefixes(np.frombuffer(b"".join(wanted), np.uint8).reshape(len(wanted), -1))
        places = np.concatenate([run.places_of(prefixes) for run in self._runs])
        damaged = len(self._damaged)
        for number in np.unique(places[:, 0]).tolist():
            rows = torch.from_numpy(places[places[:, 0] == number, 1]).long()
            shard = self._shards[number]
            with self._reading(number), safe_open(shard, framework="pt") as content:
                own = content.get_tensor("keys")[rows].numpy()
                features = content.get_tensor("features")
                if shard not in self._checked:
                    _check(shard, features)
                    self._checked.add(shard)
                for key, row in zip(own, features[rows], strict=True):
                    found.setdefault(key.tobytes(), row)
        if len(self._damaged) > damaged:  # Another shard may have the rows of the damaged one.
            self._runs = [run.without(self._damaged) for run in self._runs]
            return self.get(wanted)
        return {key: found[key] for key in wanted if key in found}

    def put(self, keys: Sequence[bytes], features: Tensor) -> None:
        """Store rows as a new shard.

        Args:
            keys: The SHA-256 of each of N images or sentences.
            features: Their rows, [N, D].
        """
        packed = torch.tensor(np.frombuffer(b"".join(keys), dtype=np.uint8)).view(len(keys), -1)
        content = safetensors.torch.save({"keys": packed, "features": features.contiguous()})
        shard = self.folder / f"{_CHECKED}{hashlib.sha256(content).hexdigest()}.safetensors"
        with atomic(shard) as scratch:
            scratch.write_bytes(content)
        self._puts_until_listing -= 1
        if self._numbers.get(str(shard), -1) in {-1, *self._damaged}:  # It may have replaced a damaged one.
            self._index([shard])

    def _index_new_shards(self) -> None:
        """List the folders. That is done the more seldom the more shards they hold, so that it stays a small cost."""
        present = {str(shard) for folder in self._folders for shard in folder.glob("*.safetensors")}
        self._index(list(map(Path, sorted(present - self._numbers.keys()))))
        self._puts_until_listing = 1 + len(present) // _SHARDS_LISTED_A_PUT

    def _index(self, shards: Sequence[Path]) -> None:
        """Add the keys of some shards as a new run, and join it with the latest runs while those are not far longer.

        So a row is sorted only about log N times, and a lookup searches as many runs.
        """
        runs = []
        for shard in shards:
            number = self._numbers[str(shard)] = len(self._shards)
            self._shards.append(shard)
            with self._reading(number), safe_open(shard, framework="np") as content:
                prefixes = _prefixes(content.get_tensor("keys"))
                runs.append(
                    _Run(prefixes, np.column_stack(np.broadcast_arrays(number, range(len(prefixes)))).astype(np.int32))
                )
        while runs and self._runs and len(self._runs[-1].prefixes) <= 2 * sum(len(run.prefixes) for run in runs):
            runs.insert(0, self._runs.pop())
        if runs:
            self._runs.append(_Run.joined(runs))

    @contextmanager
    def _reading(self, number: int) -> Iterator[None]:
        """Treat a shard that cannot be read in the block as empty, so that its rows are encoded again."""
        shard = self._shards[number]
        try:
            yield
        except (SafetensorError, IndexError, OSError) as error:
            self._damaged.add(number)
            if isinstance(error, OSError):
                log.warning(f"The cache file {shard} cannot be read ({brief(error)}), and was not used.")
                return
            log.warning(f"The cache file {shard} is damaged ({brief(error)}), so its rows are made again.")
            with suppress(OSError):  # On a read-only disk it stays, and is named each time.
                shard.unlink()


class _Run(NamedTuple):
    """Where some cached rows lie, in 16 bytes a row.

    Attributes:
        prefixes: The first 8 bytes of each row's key, in rising order, [N].
        places: For each of those, the number of its shard and its row there, [N, 2].
    """

    prefixes: np.ndarray
    places: np.ndarray

    @staticmethod
    def joined(runs: Sequence["_Run"]) -> "_Run":
        """Return the rows of all the `runs`, which need not be sorted, as one sorted run."""
        prefixes, places = map(np.concatenate, zip(*runs, strict=True))
        order = prefixes.argsort(kind="stable")
        return _Run(prefixes[order], places[order])

    def places_of(self, prefixes: np.ndarray) -> np.ndarray:
        """Return the first place [2] of each of the `prefixes` that the run has."""
        nearest = self.prefixes.searchsorted(prefixes)
        is_inside = nearest < len(self.prefixes)
        nearest = nearest[is_inside]
        return self.places[nearest[self.prefixes[nearest] == prefixes[is_inside]]]

    def without(self, shards: set[int]) -> "_Run":
        """Return the run without the rows of the `shards` with these numbers."""
        is_kept = ~np.isin(self.places[:, 0], list(shards))
        return _Run(self.prefixes[is_kept], self.places[is_kept])


def _prefixes(keys: np.ndarray) -> np.ndarray:
    """Return the first 8 bytes of each of N keys [N, 32] as one number, [N]."""
    return keys[:, :8].copy().view(np.uint64)[:, 0]


def _check(shard: Path, features: Tensor) -> None:
    """Raise a `SafetensorError` if a shard fails the checksum in its name, or has features that are not finite."""
    if shard.name.startswith(_CHECKED) and shard.stem != _CHECKED + file_digest(shard).hex():
        raise SafetensorError("it fails its checksum")
    if not features.isfinite().all():
        raise SafetensorError("it holds values that are not finite")
