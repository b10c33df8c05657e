"""Running a frozen encoder over files and prompts, through the cache."""

import hashlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from fewshot_gp._util import ranks
from fewshot_gp._util.files import value_digest
from fewshot_gp._util.progress import progress
from fewshot_gp.data.features.cache import SHARD_ROWS, FeatureCache
from fewshot_gp.data.features.views import View, common_side, one_ahead, readers
from fewshot_gp.encoders.frozen import FrozenEncoder
from fewshot_gp.encoders.images import READER_VERSION, ImageRef, image_digest, jpeg_reduction
from fewshot_gp.encoders.settings import EncodingSettings
from fewshot_gp.errors import FewShotError
from fewshot_gp.gp.kernels import unit

Item = TypeVar("Item")

_EXACT = EncodingSettings()


def chunks(items: Sequence[Item], size: int) -> list[Sequence[Item]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def digest_files(paths: Sequence[ImageRef], workers: int) -> list[bytes]:
    """Each file's SHA-256. Caches go by content, so a moved file is still known and an edited one is not."""
    return [digest for part in ranks.exchange(_digests(paths[ranks.share(len(paths))], workers)) for digest in part]


def _digests(paths: Sequence[ImageRef], workers: int) -> list[bytes]:
    digests: list[bytes] = []
    with ThreadPoolExecutor(workers) as pool, progress("Checking files", "image", total=len(paths)) as bar:
        for chunk in pool.map(lambda chunk: [image_digest(path) for path in chunk], chunks(paths, 256)):
            digests += chunk
            bar.update(len(chunk))
    return digests


def open_cache(cache_dir: Path, fingerprint: str, kind: str, precision: str = "float32") -> FeatureCache:
    """The rows of one encoder, for the `kind` image or prompt."""
    rounding = [] if precision == "float32" else [precision]  # Caches from before this choice are of float32.
    return FeatureCache(cache_dir, value_digest([fingerprint, kind, READER_VERSION, *rounding]))


class Decoded(NamedTuple):
    """An encoder's input [3, H, W], and what it shows."""

    source: object
    pixels: Tensor

    def __str__(self) -> str:
        return str(self.source)


class CachedEncoder:
    """Encodes whatever the cache lacks. A run's processes take a share each, and all get every row.

    Attributes:
        encoded: How many images and sentences have gone through the network.
        reused: How many have not.
    """

    def __init__(
        self,
        name: str,
        encoder: FrozenEncoder,
        cache_dir: Path,
        device: torch.device,
        batch_size: int,
        workers: int,
        settings: EncodingSettings = _EXACT,
    ) -> None:
        self.name, self.encoder, self.cache_dir, self.settings = name, encoder, cache_dir, settings
        self.device, self.batch_size, self.workers = device, batch_size, workers
        self.encoded = self.reused = 0

    def images(self, paths: Sequence[ImageRef], digests: Sequence[bytes], crops: int = 0, seed: int = 0) -> Tensor:
        """`encode_images` with this encoder alone, [N, D]."""
        return encode_images([self], paths, digests, crops, seed)[0]

    def class_embeddings(self, prompts: Sequence[Sequence[str]]) -> Tensor:
        """For each class, the unit mean of the unit embeddings of its prompts, [C, D]."""
        if self.encoder.text_features is None:
            raise FewShotError(f"{self.name} has no text tower, so it cannot classify by prompts.")
        sentences = [sentence for group in prompts for sentence in group]
        own = sentences[ranks.share(len(sentences))]
        keys = [hashlib.sha256(sentence.encode()).digest() for sentence in own]
        cache = open_cache(self.cache_dir, self.encoder.fingerprint, "prompt")
        table = _Table(self, cache, keys, self.encoder.text_features)
        missing = {key: sentence for key, sentence in zip(keys, own, strict=True) if key in table.missing}
        with _EXACT.autocast(self.device):
            by_length = sorted(missing, key=lambda key: len(missing[key]))  # A batch costs what its longest does.
            for key in progress(f"Encoding with {self.name}", "prompt", by_length):
                table.add(key, missing[key])
        embeddings = unit(table.gathered())
        return unit(torch.stack([group.mean(0) for group in embeddings.split([len(group) for group in prompts])]))

    def run(self, batch: Sequence[Decoded]) -> Tensor:
        """The network on N inputs, without the cache: float32 [N, D] on the CPU."""
        self.encoder.network.to(self.device)
        with torch.no_grad():
            return self._finite(self._image_features(batch), batch)

    def summary(self) -> str:
        counts = f"encoded {self.encoded:,} images, and took {self.reused:,} from the cache"
        return f"{self.name}: {counts}. The precision is {self.settings.precision}."

    def _image_features(self, batch: Sequence[Decoded]) -> Tensor:
        with self.settings.autocast(self.device):
            return self.encoder.image_features(torch.stack([item.pixels for item in batch]).to(self.device))

    @torch.no_grad()
    def _encode(self, batch: list[Item], encode: Callable[[Sequence[Item]], Tensor]) -> Tensor:
        # Rounding depends on a batch's size. Filling the last batch keeps a row the same whatever else was cached.
        return self._finite(encode(batch + batch[-1:] * (self.batch_size - len(batch)))[: len(batch)], batch)

    def _finite(self, features: Tensor, batch: Sequence[object]) -> Tensor:
        features = features.float().cpu()
        if not (finite := features.isfinite().all(-1)).all():
            culprit, cause = batch[int(finite.int().argmin())], "Its weights may be damaged."
            if self.settings.precision == "float16":
                cause = "It may overflow float16: set the precision to bfloat16 or float32."
            raise FewShotError(f"{self.name} gave non-finite features for {culprit}. {cause}")
        return features


def encode_images(
    encoders: Sequence[CachedEncoder],
    paths: Sequence[ImageRef],
    digests: Sequence[bytes],
    crops: int = 0,
    seed: int = 0,
) -> list[Tensor]:
    """Each encoder's features of N files, [N, D_e]. With `crops`, the mean over that many random crops of each.

    The encoders differ in their networks alone. A view is decoded once for all that lack it, a batch ahead of them.
    """
    first, own = encoders[0], ranks.share(len(paths))  # By position, since each process may see another cache.
    side = common_side([x.encoder.side for x in encoders]) if first.settings.reduce_jpegs else None
    with readers(first.workers) as pool:
        reductions = pool.map(lambda path: jpeg_reduction(path, side), paths[own]) if side else [1] * len(paths[own])
        views = [View.of(*parts) for parts in zip(paths[own], digests[own], reductions, strict=True)]
        if crops:
            views = [view.crop(seed, number) for view in views for number in range(crops)]
        keys, tables = [view.key for view in views], []
        for x in encoders:
            cache = open_cache(x.cache_dir, x.encoder.fingerprint, "image", x.settings.precision)
            tables.append(_Table(x, cache, keys, x._image_features))

        def decode(view: View) -> list[tuple[_Table[Decoded], bytes, Decoded]]:
            image, lacking = view.read(), (table for table in tables if view.key in table.missing)
            return [(table, view.key, Decoded(view, table.owner.encoder.preprocess(image))) for table in lacking]

        todo = list({x.key: x for x in views if any(x.key in table.missing for table in tables)}.values())
        with progress("Encoding", "image", total=len(todo)) as bar:
            for batch in one_ahead(pool.map(decode, part) for part in chunks(todo, first.batch_size)):
                for inputs in batch:
                    for table, key, item in inputs:
                        table.add(key, item)
                    bar.update()
    features = [table.gathered() for table in tables]
    return [x.unflatten(0, (len(paths), crops)).mean(1) for x in features] if crops else features


class _Table(Generic[Item]):
    """One encoder's rows for this process's `keys`. Each `missing` one is to be added once, in any order."""

    def __init__(
        self,
        owner: CachedEncoder,
        cache: FeatureCache,
        keys: Sequence[bytes],
        encode: Callable[[Sequence[Item]], Tensor],
    ) -> None:
        self.owner, self.cache, self.keys, self.encode = owner, cache, keys, encode
        self.rows = cache.get(keys)
        self.missing = frozenset(keys) - self.rows.keys()
        self._to_come, self._waiting, self._unsaved = len(self.missing), dict[bytes, Item](), list[bytes]()
        if self.missing:
            owner.encoder.network.to(owner.device)

    def add(self, key: bytes, item: Item) -> None:
        self._waiting[key] = item
        self._to_come -= 1
        if len(self._waiting) < self.owner.batch_size and self._to_come:
            return
        self.rows.update(zip(self._waiting, self.owner._encode(list(self._waiting.values()), self.encode), strict=True))
        self._unsaved += self._waiting
        self._waiting = {}
        if len(self._unsaved) >= SHARD_ROWS or not self._to_come:
            self.cache.put(self._unsaved, torch.stack([self.rows[key] for key in self._unsaved]))
            self._unsaved = []

    def gathered(self) -> Tensor:
        """The rows of all processes, [N, D]."""
        own = (torch.stack([self.rows[key] for key in self.keys]), len(self.missing)) if self.keys else None
        parts = [part for part in ranks.exchange(own) if part]
        features, encoded = torch.cat([part[0] for part in parts]), sum(part[1] for part in parts)
        self.owner.encoded += encoded
        self.owner.reused += len(features) - encoded
        return features
