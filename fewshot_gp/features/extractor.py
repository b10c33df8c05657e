"""`FeatureExtractor`, which turns images into features for every command, class and page."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import torch
from PIL import Image
from torch import Tensor

from fewshot_gp._util import ranks
from fewshot_gp._util.batching import batched
from fewshot_gp.data.image_set import ImageSet
from fewshot_gp.data.options import DataOptions
from fewshot_gp.encoders.frozen import FrozenEncoder
from fewshot_gp.encoders.registry import text_encoders
from fewshot_gp.encoders.settings import EncodingSettings
from fewshot_gp.features.encoding import CachedEncoder
from fewshot_gp.features.feature_set import FeatureOrigin, FeatureSet
from fewshot_gp.features.networks import Networks
from fewshot_gp.features.stream import Batch, FeatureStream, encode_augmented, encode_crops, encode_images
from fewshot_gp.images.augmentations import AUGMENTATIONS, Augmentation
from fewshot_gp.images.digests import digest_files
from fewshot_gp.images.reading import ImageRef
from fewshot_gp.records import EncoderRecord, Features

log = logging.getLogger(__name__)


class FeatureExtractor:
    """Runs frozen encoders over images, through the cache.

    Args:
        encoders: Each encoder, with its name before it.
        settings: How the images are read.
        options: The cache, the threads that read, and the seed of any random crops.
        device: Where the encoders run.
        batch_size: The number of images that go through an encoder at once.
        records: What a saved model is to keep of the encoders. Only labelled images need them.
    """

    def __init__(
        self,
        encoders: Iterable[tuple[str, FrozenEncoder]],
        settings: EncodingSettings,
        options: DataOptions,
        device: torch.device,
        batch_size: int,
        records: Sequence[EncoderRecord] = (),
    ) -> None:
        self.origin = FeatureOrigin(records, settings)
        self.options = options
        self.batch_size = batch_size
        self.encoders = [
            CachedEncoder(name, encoder, options.cache_dir, device, batch_size, options.workers, settings)
            for name, encoder in encoders
        ]

    @classmethod
    def for_fitting(
        cls, networks: Networks, settings: EncodingSettings, options: DataOptions, device: torch.device, batch_size: int
    ) -> Self:
        """Load the whole of `networks`, text towers included, and return their extractor.

        All of a run's processes take the first one's `settings`. The other arguments are the constructor's.
        """
        settings = ranks.exchange(settings)[0]
        encoders = zip(networks.names, networks.load(text=True), strict=True)
        return cls(encoders, settings, options, device, batch_size, networks.records)

    def transform(self, images: ImageSet, crops: int = 0) -> FeatureSet:
        """Return the features of labelled `images`. With `crops`, each is the mean over so many random crops."""
        if crops:
            return self.transform_crops(images, crops, keep_each=False)
        return self.transform_each({"images": images})["images"]

    def transform_crops(self, images: ImageSet, crops: int, keep_each: bool) -> FeatureSet:
        """Return the features of labelled images, as means over random crops.

        Args:
            images: The images.
            crops: The number of crops of each.
            keep_each: Whether the result also holds each crop's own features, as `Examples.crops`.
        """
        if len(images):
            digests = digest_files(images.images, self.options.workers)
            each = encode_crops(self.encoders, images.images, digests, crops, self.options.seed)
        else:
            each = [x[:, None].expand(0, crops, -1) for x in self._no_rows()]
        origin = replace(self.origin, crops=crops)
        found = FeatureSet.of(images, [x.mean(1) for x in each], origin, images.records(self.options.root))
        return replace(found, examples=found.examples._replace(crops=Features(tuple(each)))) if keep_each else found

    def transform_each(self, sets: Mapping[str, ImageSet]) -> dict[str, FeatureSet]:
        """Return the features of several `sets` of labelled images in one pass, so that only one batch is short."""
        images = [image for own in sets.values() for image in own.images]
        if images:
            digests = digest_files(images, self.options.workers)
            encoded = encode_images(self.encoders, images, digests)
        else:
            encoded = self._no_rows()
        parts = zip(*(features.split([len(own) for own in sets.values()]) for features in encoded), strict=True)
        return {
            name: FeatureSet.of(own, part, self.origin, own.records(self.options.root))
            for (name, own), part in zip(sets.items(), parts, strict=True)
        }

    def with_views(self, features: FeatureSet, images: Sequence[ImageRef]) -> FeatureSet:
        """Return the `features` of training `images` with those of their views."""
        rows = features.examples
        return replace(features, examples=rows._replace(views=self.views(images, rows.features.encoded)))

    def views(
        self,
        images: Sequence[ImageRef],
        encoded: Sequence[Tensor],
        augmentations: Sequence[Augmentation] = AUGMENTATIONS,
    ) -> tuple[Tensor, ...] | None:
        """Encode a few altered copies of each training image.

        Encoders that read text, and their taps, are the largest networks. They are shown the views only if there is no
        other encoder.

        Args:
            images: N readable images.
            encoded: Each encoder's features of any images, which show its width D.
            augmentations: What makes each of the V copies.

        Returns:
            One tensor [N, V, D] for each encoder, where V is 0 if it was not shown the views. None without images.
        """
        if not images:
            return None
        skipped = text_encoders([encoder.name for encoder in self.encoders])
        shown = {number: encoder for number, encoder in enumerate(self.encoders) if number not in skipped}
        shown = shown or dict(enumerate(self.encoders))
        found = encode_augmented(
            list(shown.values()), images, digest_files(images, self.options.workers), augmentations
        )
        by_number = dict(zip(shown, found, strict=True))
        return tuple(by_number.get(n, x.new_zeros(len(images), 0, x.shape[1])) for n, x in enumerate(encoded))

    def stream(
        self, images: Iterable[Any], cache: bool = True, on_saving: Callable[[], None] = lambda: None
    ) -> Iterator[Batch]:
        """Encode any number of unlabelled images in flat memory. An unreadable one gets a reason, and stops no other.

        Args:
            images: Files, or images in memory.
            cache: Whether features are looked for in the cache, and kept there.
            on_saving: Called whenever features have been kept.

        Returns:
            The batches, in the order of the images.
        """
        stream = FeatureStream(self.encoders, cache=cache, on_saving=on_saving)
        return stream.batches(batched(images, self.batch_size))

    def class_embeddings(self, encoder: int, prompts: Sequence[Sequence[str]]) -> Tensor:
        """Return the unit embeddings [C, D] of C classes' `prompts`, by the text tower at the position `encoder`."""
        return self.encoders[encoder].class_embeddings(prompts)

    def report(self) -> None:
        """Log how many images each encoder has encoded, and how many it found in the cache."""
        for encoder in self.encoders:
            log.info(encoder.summary())

    def free_device(self) -> None:
        """Move the networks to the CPU, since a fit needs the device's memory."""
        for encoder in self.encoders:
            encoder.encoder.network.cpu()

    def _no_rows(self) -> list[Tensor]:
        """Return features [0, D] for each encoder. Only running an encoder shows its width."""
        blank = Image.new("RGB", (64, 64))
        for encoder in self.encoders:
            encoder.encoder.network.to(encoder.device)
        return [x.run([x.encoder.preprocess(blank)], ["a blank image"], False)[:0] for x in self.encoders]
