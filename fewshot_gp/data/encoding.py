"""Running a frozen encoder over files and prompts, through the cache."""

import hashlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from fewshot_gp import ranks
from fewshot_gp.data.feature_cache import FeatureCache
from fewshot_gp.encoders.frozen import FrozenEncoder
from fewshot_gp.errors import FewShotError
from fewshot_gp.files import value_digest
from fewshot_gp.gp.kernels import unit
from fewshot_gp.images import READER_VERSION, ImageRef, image_digest, random_crop, read_image
from fewshot_gp.progress import progress

Item = TypeVar("Item")

_SHARD_ROWS = 1024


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


class _View(NamedTuple):
    """An image, or the random crop of it that `key` seeds."""

    path: ImageRef
    key: bytes | None

    def read(self) -> Image.Image:
        image = read_image(self.path)
        return image if self.key is None else random_crop(image, np.random.default_rng(list(self.key)))

    def __str__(self) -> str:
        return str(self.path)


class CachedEncoder:
    """Encodes whatever the cache lacks, in float32. A run's processes take a share each, and all get every row.

    Attributes:
        encoded: How many images and sentences have gone through the network.
        reused: How many have not.
    """

    def __init__(
        self, name: str, encoder: FrozenEncoder, cache_dir: Path, device: torch.device, batch_size: int, workers: int
    ) -> None:
        self.name, self.encoder, self.cache_dir = name, encoder, cache_dir
        self.device, self.batch_size, self.workers = device, batch_size, workers
        self.encoded = self.reused = 0

    def images(self, paths: Sequence[ImageRef], digests: Sequence[bytes], crops: int = 0, seed: int = 0) -> Tensor:
        """The features of N files, [N, D]. With `crops`, the mean over that many random crops of each."""
        if not crops:
            return self._views([_View(path, None) for path in paths], digests)
        # A crop is drawn from its own key, so the key says all that decides its pixels.
        keys = [
            hashlib.sha256(digest + f"crop {seed} {n}".encode()).digest() for digest in digests for n in range(crops)
        ]
        views = [_View(paths[position // crops], key) for position, key in enumerate(keys)]
        return self._views(views, keys).unflatten(0, (len(paths), crops)).mean(1)

    def _views(self, views: Sequence[_View], keys: Sequence[bytes]) -> Tensor:
        with ThreadPoolExecutor(self.workers) as pool:

            def encode(batch: Sequence[_View]) -> Tensor:
                pixels = list(pool.map(lambda view: self.encoder.preprocess(view.read()), batch))
                return self.encoder.image_features(torch.stack(pixels).to(self.device))

            return self._through_cache("image", views, keys, encode)

    def class_embeddings(self, prompts: Sequence[Sequence[str]]) -> Tensor:
        """For each class, the unit mean of the unit embeddings of its prompts, [C, D]."""
        if self.encoder.text_features is None:
            raise FewShotError(f"{self.name} has no text tower, so it cannot classify by prompts.")
        sentences = [sentence for group in prompts for sentence in group]
        keys = [hashlib.sha256(sentence.encode()).digest() for sentence in sentences]
        embeddings = unit(self._through_cache("prompt", sentences, keys, self.encoder.text_features))
        return unit(torch.stack([group.mean(0) for group in embeddings.split([len(group) for group in prompts])]))

    def _through_cache(
        self, kind: str, items: Sequence[Item], keys: Sequence[bytes], encode: Callable[[Sequence[Item]], Tensor]
    ) -> Tensor:
        # Shared out by position, not by what is missing: each process may see another cache.
        own = ranks.share(len(keys))
        parts = ranks.exchange(self._rows(kind, items[own], keys[own], encode) if keys[own] else None)
        encoded = sum(part[1] for part in parts if part)
        self.encoded, self.reused = self.encoded + encoded, self.reused + len(keys) - encoded
        return torch.cat([part[0] for part in parts if part])

    def _rows(
        self, kind: str, items: Sequence[Item], keys: Sequence[bytes], encode: Callable[[Sequence[Item]], Tensor]
    ) -> tuple[Tensor, int]:
        """The features, and how many of them were not in the cache."""
        cache = FeatureCache(self.cache_dir, value_digest([self.encoder.fingerprint, kind, READER_VERSION]))
        rows = cache.get(keys)
        missing = {key: item for key, item in zip(keys, items, strict=True) if key not in rows}
        if missing:
            self.encoder.network.to(self.device)
        todo = list(missing)
        with progress(f"Encoding with {self.name}", kind, total=len(todo)) as bar:
            for shard in chunks(todo, _SHARD_ROWS):
                parts = []
                for batch in chunks(shard, self.batch_size):
                    parts.append(self._encode([missing[key] for key in batch], encode))
                    bar.update(len(batch))
                features = torch.cat(parts)
                cache.put(shard, features)
                rows.update(zip(shard, features, strict=True))
        return torch.stack([rows[key] for key in keys]), len(missing)

    @torch.no_grad()
    def _encode(self, batch: list[Item], encode: Callable[[Sequence[Item]], Tensor]) -> Tensor:
        # Rounding depends on a batch's size. Filling the last batch keeps a row the same whatever else was cached.
        features = encode(batch + batch[-1:] * (self.batch_size - len(batch)))[: len(batch)].float().cpu()
        if not (finite := features.isfinite().all(-1)).all():
            culprit = batch[int(finite.int().argmin())]
            raise FewShotError(f"{self.name} gave non-finite features for {culprit}. Its weights may be damaged.")
        return features
