"""The steps of fitting and predicting that `ImageClassifier` once took alone, in terms of today's."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fewshot_gp.api.fitting import fit_images
from fewshot_gp.data.context import DataContext
from fewshot_gp.data.features.encoding import CachedEncoder
from fewshot_gp.data.features.networks import Networks
from fewshot_gp.data.features.sources import ImageSource
from fewshot_gp.data.features.stream import Batch, FeatureStream
from fewshot_gp.data.features.views import batched
from fewshot_gp.data.own.given import GivenImages
from fewshot_gp.encoders.frozen import FrozenEncoder, as_pixels
from fewshot_gp.encoders.registry import prior_encoder
from fewshot_gp.saved import SavedModel


class Reader(NamedTuple):
    preprocess: Callable
    forward: Callable

    @staticmethod
    def of_encoder(encoder: FrozenEncoder) -> "Reader":
        return Reader(encoder.preprocess, encoder.image_features)

    @staticmethod
    def of_pixels(image_format: Any) -> "Reader":
        return Reader.of_encoder(as_pixels(image_format))


def encode(items: Iterable[Any], readers: Sequence[Reader], device: torch.device, batch_size: int) -> Iterator[Batch]:
    options = Path(), device, batch_size, torch.get_num_threads()
    encoders = [CachedEncoder("A reader", FrozenEncoder(torch.nn.Identity(), *x, {}), *options) for x in readers]
    for batch in FeatureStream(encoders, cache=False).batches(batched(items, batch_size)):
        yield batch._replace(encoded=[x.to(device) for x in batch.encoded])


def fit_ensemble(before: Any, old: Any, new: Any, encoders: Any, templates: Any, sentences: Any) -> SavedModel:
    first, names, images = encoders[0], [x.name for x in encoders], dict[str, list[Path]]()
    for image in new:
        images.setdefault(image.label, []).append(image.path)
    data = DataContext(cache_dir=str(first.cache_dir), precision=first.settings.precision, reduce_jpegs=False)
    data.networks = Networks(names, first.cache_dir, loaded=[x.encoder for x in encoders], has_text=True)
    prompts = (None if sentences or prior_encoder(names) is None else templates), sentences and str(sentences)
    source = ImageSource(GivenImages(images, data.screen, old), names, *prompts, None, None, 0, first.batch_size)
    return fit_images(source, data, first.device, {}, before)
