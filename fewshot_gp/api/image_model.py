"""`ImageModel`: a fitted model together with its encoders, which answers images."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

from fewshot_gp._util.files import Place
from fewshot_gp._util.progress import progress
from fewshot_gp.api.answers import Answer, Together, answers
from fewshot_gp.api.example_files import ExampleFiles
from fewshot_gp.api.heads import FittedHead, Head, KnownSharesHead
from fewshot_gp.api.opening import networks_of, save_model
from fewshot_gp.api.options import ImageOptions
from fewshot_gp.api.shares import as_shares
from fewshot_gp.api.together import as_one_pile, require_ensemble
from fewshot_gp.calibration.decisions import Policy
from fewshot_gp.data.folders import ImageInput, Item, as_items
from fewshot_gp.encoders.frozen import as_pixels
from fewshot_gp.encoders.settings import EncodingSettings
from fewshot_gp.errors import FewShotError
from fewshot_gp.features.extractor import FeatureExtractor
from fewshot_gp.features.networks import Networks
from fewshot_gp.features.stream import Batch
from fewshot_gp.images.reading import ImageFormat
from fewshot_gp.images.scans import Range, Scans
from fewshot_gp.models.anomaly.detector import Detector
from fewshot_gp.models.episodic import EpisodicPredictor
from fewshot_gp.models.predictor import FeaturePredictor
from fewshot_gp.saved import SavedModel, model_folder

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ImageModel:
    """A saved model that is ready for images. Learning more images gives another one.

    Attributes:
        saved: The model.
        networks: Its frozen encoders.
        options: How the user wants images to be read and encoded.
        fitted_head: What turns features into probabilities. An episodic model has none until it gets a support set.
            A model of several labels has none either, and a `Tagger` answers for it.
        folder: The absolute path that the model was loaded from, if it was loaded.
        support_range: The pixel range that an episodic model has taken from its support set, if any.
    """

    saved: SavedModel
    networks: Networks
    options: ImageOptions
    fitted_head: Head | None
    folder: Path | None = None
    support_range: Range | None = None

    @classmethod
    def load(cls, folder: Place, options: ImageOptions, lazy: bool = False) -> Self:
        """Open a saved model.

        Args:
            folder: The model's folder, or that of the run that made it.
            options: If they name encoders, those say where the model's own now lie.
            lazy: Whether to load the encoders only once an image is missing from the cache.
        """
        folder = model_folder(folder)
        saved = SavedModel.load(folder, options.device)
        if isinstance(saved.predictor, Detector):
            raise FewShotError(f"The model in {folder} finds defects, and has no classes. Use AnomalyDetector.load.")
        is_episodic = isinstance(saved.predictor, EpisodicPredictor)
        if not (is_episodic or (saved.encoders and all(encoder.weights_sha256 for encoder in saved.encoders))):
            raise FewShotError(
                f"The model in {folder} was fitted on features, so it cannot read images. Use GPEnsembleClassifier."
            )
        if options.encoders and not saved.encoders:
            raise FewShotError(f"The model in {folder} holds its whole network, and takes no encoders.")
        networks = networks_of(saved, folder, options, lazy)
        options = replace(options, encoders=networks.names, templates=saved.templates or options.templates)
        head = FittedHead(saved) if isinstance(saved.predictor, FeaturePredictor) else None
        return cls(saved, networks, options, head, folder.absolute())

    @property
    def is_episodic(self) -> bool:
        """Whether the model takes its classes from a support set."""
        return isinstance(self.saved.predictor, EpisodicPredictor)

    @property
    def used_networks(self) -> Networks:
        """The encoders that new images go through. Their features are what `head` takes."""
        return self.networks.only(self.saved.used_encoders)

    @property
    def head(self) -> Head:
        """What turns features into probabilities."""
        if self.fitted_head is None and not self.is_episodic:
            raise FewShotError("This needs a model that gives each image one class, and this one gives several labels.")
        if self.fitted_head is None:
            raise FewShotError("The model has no classes yet. Call fit with labelled images first.")
        return self.fitted_head

    @property
    def settings(self) -> EncodingSettings:
        """How new images are read."""
        fitted = replace(self.saved.encoding, pixel_range=self.support_range or self.saved.encoding.pixel_range)
        return self.options.data.reading.resolve(self.options.device, fitted)

    @property
    def scans(self) -> Scans:
        """How images of many bits, bands or planes are read."""
        return self.settings.scans

    @property
    def example_files(self) -> ExampleFiles:
        """What finds the labelled images on disk, to show them."""
        images = self.saved.images if self.fitted_head is None else self.fitted_head.images
        return ExampleFiles(images, self.folder, self.scans.bands, self.scans.plane)

    def with_policy(self, abstain_rate: float | None, max_error: float | None) -> Self:
        """Return the model with another `abstain_rate` or `max_error` as its default. None keeps its own."""
        policy = self.saved.policy.asked(None, abstain_rate, max_error)
        (self.fitted_head or self.saved.predictor).held_out.warn_unless_it_can_keep(max_error)
        return replace(self, saved=replace(self.saved, policy=policy))

    def with_shares(self, shares: Any) -> Self:
        """Return the model for images whose classes have these `shares`, as `as_shares` takes them. None keeps it."""
        if shares is None:
            return self
        return replace(self, fitted_head=KnownSharesHead(self.head, as_shares(shares, self.head.classes)))

    def encode(self, images: Iterable[Item], cache: bool = True, quick_start: bool = False) -> Iterator[Batch]:
        """Encode images as the model's own were. For a model that holds its whole network, the features are pixels.

        Args:
            images: Files, or images in memory.
            cache: Whether features are looked for in the cache, and kept there.
            quick_start: Whether to start as fast as possible, without the cache, because there are only a few images.
        """
        options = self.options
        networks = self.used_networks
        pixels = getattr(self.saved.predictor, "inputs", None)
        if isinstance(pixels, ImageFormat):
            encoders = [("Decoding", as_pixels(pixels))]
            settings = replace(self.settings, precision="float32", reduce_jpegs=False)
            cache = False
        else:
            quick = networks.quickly() if quick_start and options.device.type == "cpu" else None
            encoders = list(zip(networks.names, quick or networks.lazily(), strict=True))
            settings = self.settings
            cache = cache and not quick
        extractor = FeatureExtractor(encoders, settings, options.data, options.device, options.batch_size)
        return extractor.stream(images, cache, networks.remember)

    def stream(
        self,
        images: ImageInput | Iterable[ImageInput],
        *,
        top: int = 3,
        examples: int = 3,
        coverage: float | None = None,
        abstain_rate: float | None = None,
        cache: bool = True,
        max_error: float | None = None,
        together: bool = False,
        suggested_first: bool = False,
        quick_start: bool = False,
    ) -> Iterator[Answer]:
        """Classify images as `ImageClassifier.stream` describes. `quick_start` is that of `encode`."""
        head = self.head
        if top < 1 or examples < 0:
            raise FewShotError(f"top must be at least 1 and examples at least 0, but they are {top} and {examples}.")
        policy = self.saved.policy.asked(coverage, abstain_rate, max_error)
        head.held_out.warn_unless_it_can_keep(policy.max_error)
        head.held_out.warn_unless_it_supports(policy.coverage, head.calibrated)
        if together or suggested_first:
            require_ensemble(self.saved.predictor)
            if isinstance(head, KnownSharesHead):
                raise FewShotError("Judging images together estimates their shares itself, so none can be given.")
        batches = self.encode(as_items(images), cache, quick_start)
        answer = partial(self._answers, policy, top, examples)
        if together or suggested_first:
            encoded = list(progress("Encoding", "batch", batches))
            predictor = self.saved.for_predicting().predictor
            return self._watching_for_a_shift(as_one_pile(predictor, head, encoded, answer, together, suggested_first))
        return self._watching_for_a_shift(found for batch in batches for found in answer(batch))

    def save(self, folder: Place, overwrite: bool = False, with_encoders: bool = False) -> None:
        """Write the model as `ImageClassifier.save` describes."""
        if self.is_episodic and not with_encoders:
            raise FewShotError("An episodic model is not changed by its support set, so there is nothing new to save.")
        save_model(self.saved, self.networks, folder, overwrite, with_encoders)

    def _watching_for_a_shift(self, found: Iterable[Answer]) -> Iterator[Answer]:
        """Yield the answers, and warn after the last if the images as a whole are unlike the training images."""
        test = self.head.shift_test()
        for answer in found:
            if answer.uncertainty is not None:
                test.add([answer.uncertainty])
            yield answer
        if test.is_shifted:
            log.warning(
                f"These images look unlike the training images: {test.unfamiliar:,} of {test.images:,} are unfamiliar. "
                "Has the camera, the light or the subject changed? Their probabilities may be too high."
            )

    def _answers(
        self, policy: Policy, top: int, examples: int, batch: Batch, together: Together | None = None
    ) -> Iterator[Answer]:
        """Yield the batch's answers, which are those of its pile if `together` is given."""
        paths = [str(item) if isinstance(item, Path) else None for item in batch.items]
        readable = [path for path, error in zip(paths, batch.errors, strict=True) if error is None]
        found: Iterator[Answer] = iter([])
        if readable:
            judged = self.head.judge([features.to(self.options.device) for features in batch.encoded])
            found = answers(readable, judged, self.head, policy, top, examples, together)
        for path, error in zip(paths, batch.errors, strict=True):
            yield next(found) if error is None else Answer(path, error=error)
