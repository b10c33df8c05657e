"""New images through the feature cache and the frozen encoders, in their order and in flat memory."""

import functools
import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Executor
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from fewshot_gp.api.embedding import Batch, Item
from fewshot_gp.data.features.cache import SHARD_ROWS
from fewshot_gp.data.features.encoding import CachedEncoder, Decoded, open_cache
from fewshot_gp.data.features.networks import Networks
from fewshot_gp.data.features.views import View, common_side, one_ahead, readers
from fewshot_gp.encoders.frozen import FrozenEncoder
from fewshot_gp.encoders.images import UnreadableImage, image_digest, jpeg_reduction, read_image
from fewshot_gp.encoders.settings import EncodingSettings
from fewshot_gp.errors import brief

log = logging.getLogger(__name__)


class _Image(NamedTuple):
    """An item on its way, with the reason why it cannot be read, if any.

    Attributes:
        key: Its key in the cache, if it is a file and the cache is in use.
        rows: For each encoder its features [D], once they are known.
        pixels: For each encoder that lacks them, its input.
    """

    item: Item
    reduction: int = 1
    key: bytes | None = None
    error: str | None = None
    rows: Sequence[Tensor | None] = ()
    pixels: Sequence[Tensor | None] = ()


class FeatureStream:
    """One pass over some images. The networks are loaded when the first image is met that the cache lacks."""

    def __init__(
        self, networks: Networks, settings: EncodingSettings, device: torch.device, batch_size: int, cache: bool
    ) -> None:
        self.networks, self.settings, self.device, self.batch_size = networks, settings, device, batch_size
        self._reads = self._writes = cache
        self._encoders: list[CachedEncoder] = []
        self._unsaved: list[dict[bytes, Tensor]] = [{} for _ in networks.names]
        self._open_caches()

    def batches(self, items: Iterable[Item]) -> Iterator[Batch]:
        remaining, seen = iter(items), 0
        parts = iter(lambda: list(itertools.islice(remaining, self.batch_size)), [])
        try:
            with readers(torch.get_num_threads()) as pool:
                for images in one_ahead(self._begin(part, pool) for part in parts):
                    batch = self._finish(list(images))
                    seen += len(batch.items)
                    if max(map(len, self._unsaved)) >= SHARD_ROWS:
                        self._save()
                    yield batch
        finally:
            if seen > 1:  # A server that is asked about one image at a time would leave a file for each.
                self._save()

    def _open_caches(self) -> None:
        self._signatures = self.networks.signatures()
        self._side = common_side([x.side for x in self._signatures]) if self.settings.reduce_jpegs else None
        folder, precision = self.networks.cache_dir, self.settings.precision
        self._caches = [open_cache(folder, x.fingerprint, "image", precision) for x in self._signatures]

    def _begin(self, items: list[Item], pool: Executor) -> Iterator[_Image]:
        """Look the items up, and start to decode those that an encoder lacks."""
        images = list(pool.map(self._identify, items))
        keys = [image.key for image in images if image.key]
        found = [cache.get(keys) if keys else {} for cache in self._caches]
        images = [image._replace(rows=[rows.get(image.key or b"") for rows in found]) for image in images]
        if not self._encoders and any(map(_lacks_rows, images)):
            self._encoders = self.networks.cached_encoders(self.device, self.batch_size, self.settings)
            if self.networks.signatures() != self._signatures:  # A library has changed since they were written down.
                self._open_caches()
                return self._begin(items, pool)
        return pool.map(functools.partial(_decode, encoders=[x.encoder for x in self._encoders]), images)

    def _identify(self, item: Item) -> _Image:
        if not isinstance(item, Path):
            return _Image(item)
        try:
            reduction = jpeg_reduction(item, self._side)  # First, so that what is no image is never hashed.
            return _Image(item, reduction, View.of(item, image_digest(item), reduction).key if self._reads else None)
        except UnreadableImage as error:
            return _Image(item, error=error.reason)
        except OSError as error:
            return _Image(item, error=error.strerror or brief(error))

    def _finish(self, images: list[_Image]) -> Batch:
        read, encoded = [image for image in images if image.error is None], []
        for number, unsaved in enumerate(self._unsaved if read else []):
            rows = [image.rows[number] for image in read]
            inputs = {
                position: Decoded(image.item, pixels)
                for position, image in enumerate(read)
                if image.pixels and (pixels := image.pixels[number]) is not None
            }
            if inputs:
                for position, row in zip(inputs, self._encoders[number].run(list(inputs.values())), strict=True):
                    rows[position] = row
                    if self._writes and (key := read[position].key):
                        unsaved[key] = row
            encoded.append(torch.stack([row for row in rows if row is not None]).to(self.device))
        return Batch([image.item for image in images], [image.error for image in images], encoded)

    def _save(self) -> None:
        unsaved, self._unsaved = self._unsaved, [{} for _ in self._unsaved]
        if not self._writes:
            return
        try:
            for cache, rows in zip(self._caches, unsaved, strict=True):
                if rows:
                    cache.put(list(rows), torch.stack(list(rows.values())))
            self.networks.remember()
        except OSError as error:  # The answers do not depend on it, and a deployed model's disk is often read-only.
            self._writes = False
            log.warning(
                f"The features cannot be kept in {self.networks.cache_dir} ({error.strerror or brief(error)}), "
                "so a second pass will encode them again."
            )


def _lacks_rows(image: _Image) -> bool:
    return image.error is None and any(row is None for row in image.rows)


def _decode(image: _Image, encoders: Sequence[FrozenEncoder]) -> _Image:
    if not _lacks_rows(image):
        return image
    try:
        picture = read_image(image.item, image.reduction)
    except UnreadableImage as error:
        return image._replace(error=error.reason)
    pairs = zip(encoders, image.rows, strict=True)
    return image._replace(pixels=[encoder.preprocess(picture) if row is None else None for encoder, row in pairs])
