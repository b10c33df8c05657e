"""The one way from image files to features: through the cache and the frozen encoders, in their order."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fewshot_gp._util import ranks
from fewshot_gp._util.batching import chunks, one_ahead
from fewshot_gp._util.progress import progress
from fewshot_gp._util.row_cache import SHARD_ROWS
from fewshot_gp.encoders.shortcuts import AttentionByProducts
from fewshot_gp.errors import brief
from fewshot_gp.features.encoding import CachedEncoder
from fewshot_gp.features.views import View, common_side, readers
from fewshot_gp.images.augmentations import Augmentation
from fewshot_gp.images.reading import ImageRef, UnreadableImage, image_digest

log = logging.getLogger(__name__)


class Batch(NamedTuple):
    """The features of a group of images.

    Attributes:
        items: The images.
        errors: For each image, why it cannot be read, or None.
        encoded: One tensor [M, D] for each encoder, with a row for each readable image. Empty if there is none.
    """

    items: list[Any]
    errors: list[str | None]
    encoded: list[Tensor]


@dataclass
class _Image:
    """An image on its way through the encoders. `rows` gathers its features [D] by the encoder's position."""

    view: View
    error: str | None = None
    rows: dict[int, Tensor] = field(default_factory=dict)


@dataclass
class FeatureStream:
    """One pass over images. Each is decoded once for all encoders that need it, while they work on the batch before.

    Attributes:
        encoders: The encoders, which share their settings, device and batch size.
        fitting: Whether the items are `View`s that a model is fitted on. A row then never depends on what else was
            cached, and an unreadable image or a cache that cannot be written is an error.
        cache: Whether rows are looked for in the cache, and kept there.
        on_saving: Called whenever rows have been kept.
        counts: How many images have gone through each network.
    """

    encoders: Sequence[CachedEncoder]
    fitting: bool = False
    cache: bool = True
    on_saving: Callable[[], None] = lambda: None

    def __post_init__(self) -> None:
        self.counts = [0] * len(self.encoders)
        self._writes = self.cache
        self._waiting: list[list[tuple[_Image, Tensor]]] = [[] for _ in self.encoders]
        self._unsaved: list[dict[bytes, Tensor]] = [{} for _ in self.encoders]

    def batches(self, groups: Iterable[Sequence[Any]]) -> Iterator[Batch]:
        """Yield a `Batch` for each of the `groups` of images. Only one group is in memory at a time."""
        seen = 0
        self._bar = progress("Encoding", "image", disable=not self.fitting)
        try:
            with readers(self.encoders[0].workers) as pool, self._bar:
                for decoded, group in one_ahead(part for items in groups for part in self._begin(items, pool)):
                    for image, inputs in decoded:
                        self._bar.update()
                        for number, pixels in inputs.items():
                            self._waiting[number].append((image, pixels))
                            if len(self._waiting[number]) == self.encoders[number].batch_size:
                                self._run(number)
                    if group is not None:
                        seen += len(group)
                        yield self._finish(group)
        finally:
            # A server that is asked about one image at a time would otherwise leave a file for each.
            if seen > 1 or self.fitting:
                self._save()

    def _begin(self, items: Sequence[Any], pool: Executor) -> Iterator[tuple[Iterator[Any], list[_Image] | None]]:
        """Look a group up in the cache, and yield the decoding of each batch that is missing.

        The whole group is yielded with its last batch, and None with the others.
        """
        if self.fitting:
            images = [_Image(view) for view in items]
        else:
            side = common_side(self.encoders)
            images = list(pool.map(lambda item: self._identify(item, side), items))
        for number, encoder in enumerate(self.encoders if self.cache else ()):
            found = encoder.image_cache.get(image.view.key for image in images if image.view.key)
            for image in (image for image in images if image.view.key in found):
                image.rows[number] = found[image.view.key]
        todo = [image for image in images if image.error is None and len(image.rows) < len(self.encoders)]
        for number, encoder in enumerate(self.encoders):
            if not self.counts[number] and any(number not in image.rows for image in todo):
                encoder.encoder.network.to(encoder.device)
        self._bar.total = len(todo)
        parts = chunks(todo, self.encoders[0].batch_size) or [[]]
        for part in parts:
            yield pool.map(self._decode, part), images if part is parts[-1] else None

    def _identify(self, item: Any, side: int | None) -> _Image:
        try:
            view = View.of(item, self.encoders[0].settings, side)
            if not (self.cache and isinstance(item, Path)):
                return _Image(view)
            return _Image(view.keyed(image_digest(item)))
        except (UnreadableImage, OSError) as error:
            return _Image(View(item, b""), error.reason if isinstance(error, UnreadableImage) else error.strerror)

    def _decode(self, image: _Image) -> tuple[_Image, dict[int, Tensor]]:
        try:
            picture = image.view.read()
        except UnreadableImage as error:
            if self.fitting:
                raise
            image.error = error.reason
            return image, {}
        wanted = {n: x.encoder.preprocess for n, x in enumerate(self.encoders) if n not in image.rows}
        # A network and its taps have the same function, which then runs only once. It may not be hashable.
        distinct = {id(preprocess): preprocess for preprocess in wanted.values()}
        pixels = {identity: preprocess(picture) for identity, preprocess in distinct.items()}
        return image, {number: pixels[id(preprocess)] for number, preprocess in wanted.items()}

    def _run(self, number: int) -> None:
        images, pixels = zip(*self._waiting[number], strict=True)
        self._waiting[number] = []
        self.counts[number] += len(images)
        rows = self.encoders[number].run(pixels, [image.view for image in images], fill=self.fitting)
        for image, row in zip(images, rows, strict=True):
            image.rows[number] = row
            if self._writes and image.view.key:
                self._unsaved[number][image.view.key] = row
        if len(self._unsaved[number]) >= SHARD_ROWS:
            self._save()

    def _finish(self, images: list[_Image]) -> Batch:
        for number in (number for number, waiting in enumerate(self._waiting) if waiting):
            self._run(number)
        read = [image for image in images if image.error is None]
        encoded = [torch.stack([image.rows[n] for image in read]) for n in range(len(self.encoders))] if read else []
        return Batch([image.view.image for image in images], [image.error for image in images], encoded)

    def _save(self) -> None:
        unsaved = self._unsaved
        self._unsaved = [{} for _ in self.encoders]
        try:
            for encoder, rows in zip(self.encoders, unsaved, strict=True):
                if rows:
                    encoder.image_cache.put(list(rows), torch.stack(list(rows.values())))
            if self._writes:
                self.on_saving()
        except OSError as error:  # The answers do not depend on it, and a deployed model's disk is often read-only.
            if self.fitting:
                raise
            self._writes = False
            log.warning(
                f"The features cannot be kept in {self.encoders[0].cache_dir} ({error.strerror or brief(error)}), "
                "so a second pass will encode them again."
            )


def encode_images(
    encoders: Sequence[CachedEncoder], paths: Sequence[ImageRef], digests: Sequence[bytes]
) -> list[Tensor]:
    """Encode the images that a model is fitted or tested on. A run's processes take a share each.

    Args:
        encoders: The encoders, which share their settings.
        paths: N images, all of which must be readable.
        digests: The SHA-256 of each file.

    Returns:
        One tensor [N, D] for each encoder.
    """
    return _encode_views(encoders, _own_views(encoders, paths, digests))


def encode_crops(
    encoders: Sequence[CachedEncoder], paths: Sequence[ImageRef], digests: Sequence[bytes], crops: int, seed: int
) -> list[Tensor]:
    """Encode random crops of some training images. A run's processes take a share each.

    Args:
        encoders: The encoders, which share their settings.
        paths: N images, all of which must be readable.
        digests: The SHA-256 of each file.
        crops: The number of crops of each image, K.
        seed: Decides the crops.

    Returns:
        One tensor [N, K, D] for each encoder.
    """
    views = [view.crop(seed, number) for view in _own_views(encoders, paths, digests) for number in range(crops)]
    return [x.unflatten(0, (len(paths), crops)) for x in _encode_views(encoders, views)]


def encode_augmented(
    encoders: Sequence[CachedEncoder],
    paths: Sequence[ImageRef],
    digests: Sequence[bytes],
    augmentations: Sequence[Augmentation],
) -> list[Tensor]:
    """Encode V views of some training images. A run's processes take a share each.

    Args:
        encoders: The encoders, which share their settings.
        paths: N images, all of which must be readable.
        digests: The SHA-256 of each file.
        augmentations: What makes each view.

    Returns:
        One tensor [N, V, D] for each encoder.
    """
    plain = _own_views(encoders, paths, digests)
    views = [view.augmented(augmentation) for view in plain for augmentation in augmentations]
    with AttentionByProducts():
        encoded = _encode_views(encoders, views)
    return [x.unflatten(0, (len(paths), len(augmentations))) for x in encoded]


def _own_views(encoders: Sequence[CachedEncoder], paths: Sequence[ImageRef], digests: Sequence[bytes]) -> list[View]:
    """Return what the encoders are to be shown of this process's share of the images."""
    own = ranks.share(len(paths))  # By position, since each process may see another cache.
    side = common_side(encoders)
    with ThreadPoolExecutor(encoders[0].workers) as pool:
        found = pool.map(lambda path: View.of(path, encoders[0].settings, side), paths[own])
        return [view.keyed(digest) for view, digest in zip(found, digests[own], strict=True)]


def _encode_views(encoders: Sequence[CachedEncoder], views: Sequence[View]) -> list[Tensor]:
    """Encode this process's `views`, and return the rows of all processes, as one [N, D] for each encoder."""
    distinct = {view.key: view for view in views}
    stream = FeatureStream(encoders, fitting=True)
    (batch,) = stream.batches([list(distinct.values())])
    features = []
    for number, encoder in enumerate(encoders):
        rows = dict(zip(distinct, batch.encoded[number] if views else (), strict=True))
        features.append(encoder.gathered([rows[view.key] for view in views], stream.counts[number]))
    return features
