"""`Inspector`: a fitted detector together with its encoder, which answers images."""

import functools
import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self, cast

from fewshot_gp._util.files import Place
from fewshot_gp.api.example_files import ExampleFiles
from fewshot_gp.api.inspection.answers import Inspection
from fewshot_gp.api.opening import networks_of, save_model
from fewshot_gp.api.options import ImageOptions
from fewshot_gp.data.folders import ImageInput, as_items
from fewshot_gp.encoders.patches import PatchReader
from fewshot_gp.encoders.settings import EncodingSettings
from fewshot_gp.errors import FewShotError
from fewshot_gp.features.networks import Networks
from fewshot_gp.features.patches import PatchBatch, PatchExtractor
from fewshot_gp.images.scans import Scans
from fewshot_gp.models.anomaly.detector import Detector
from fewshot_gp.models.anomaly.p_values import Alarm, images_needed
from fewshot_gp.records import ImageRecord
from fewshot_gp.saved import SavedModel, model_folder

log = logging.getLogger(__name__)


def patch_extractor(
    detector: Detector, networks: Networks, settings: EncodingSettings, options: ImageOptions
) -> PatchExtractor:
    """Load the one encoder of `networks`, and return what reads images for `detector` with these `settings`."""
    (name,), (encoder,) = networks.names, networks.load()
    reader = PatchReader(name, encoder, detector.looks(encoder.side or 1), detector.aspect)
    return PatchExtractor(name, reader, settings, options.device, options.data.workers)


def describe_threshold(detector: Detector, alarm: Alarm) -> str:
    """Return a sentence that says what the threshold of a `detector`'s `alarm` rests on."""
    rate = f"{100 * alarm.false_alarm_rate:g}%"
    count = detector.good_scores().independent
    if alarm.calibrated:
        return f"The threshold comes from {count:,} held-out good images, and flags at most {rate} of images like them."
    return (
        f"The threshold is uncalibrated: it aims at {rate} false alarms, but guaranteeing that takes "
        f"{images_needed(alarm.false_alarm_rate):,} independent good images, and there are {max(count, 1):,}."
    )


@dataclass(frozen=True)
class Inspector:
    """A saved detector that is ready for images. Learning more images gives another one.

    Attributes:
        saved: The model. Its `images` are the good ones in the detector's order, followed by the bad ones.
        networks: Its frozen encoder.
        options: How the user wants images to be read and encoded.
        folder: The absolute path that the model was loaded from, if it was loaded.
    """

    saved: SavedModel
    networks: Networks
    options: ImageOptions
    folder: Path | None = None

    @classmethod
    def load(cls, folder: Place, options: ImageOptions) -> Self:
        """Open a saved detector. If the `options` name an encoder, that says where its own now lies."""
        folder = model_folder(folder)
        saved = SavedModel.load(folder, options.device)
        if not isinstance(saved.predictor, Detector):
            raise FewShotError(f"The model in {folder} is a classifier, of {saved.method}. Use ImageClassifier.load.")
        networks = networks_of(saved, folder, options, lazy=False)
        return cls(saved, networks, replace(options, encoders=networks.names), folder.absolute())

    @property
    def detector(self) -> Detector:
        """What turns patch tokens into scores."""
        return cast(Detector, self.saved.predictor)

    @functools.cached_property
    def extractor(self) -> PatchExtractor:
        """What turns images into patch tokens."""
        settings = self.options.data.reading.resolve(self.options.device, self.saved.encoding)
        return patch_extractor(self.detector, self.networks, settings, self.options)

    def __getstate__(self) -> dict[str, object]:
        return {key: value for key, value in vars(self).items() if key != "extractor"}

    @property
    def scans(self) -> Scans:
        """How images of many bits, bands or planes are read."""
        return self.extractor.settings.scans

    @property
    def example_files(self) -> ExampleFiles:
        """What finds the learnt images on disk, to show them."""
        return ExampleFiles(self.saved.images, self.folder, self.scans.bands, self.scans.plane)

    def least_typical(self) -> list[tuple[ImageRecord, float]]:
        """Return each good image with its held-out score, the highest first. Nothing is held out of a single group."""
        if not self.detector.good_scores().independent:
            return []
        scored = zip(self.saved.images, self.detector.held_out_scores.tolist(), strict=False)
        return sorted(scored, key=lambda pair: -pair[1])

    def with_rate(self, false_alarm_rate: float | None) -> Self:
        """Return the model with another `false_alarm_rate`. None keeps its own."""
        if false_alarm_rate is None:
            return self
        detector = replace(self.detector, false_alarm_rate=false_alarm_rate)
        return replace(self, saved=replace(self.saved, predictor=detector))

    def stream(
        self, images: ImageInput | Iterable[ImageInput], false_alarm_rate: float | None = None
    ) -> Iterator[Inspection]:
        """Answer any number of `images` in flat memory, at the model's own `false_alarm_rate` unless one is given."""
        alarm = self.detector.alarm(false_alarm_rate)
        batches = self.extractor.batches(as_items(images), self.options.batch_size)
        return (answer for batch in batches for answer in self._answers(batch, alarm))

    def save(self, folder: Place, overwrite: bool = False, with_encoders: bool = False) -> None:
        """Write the model as `AnomalyDetector.save` describes."""
        save_model(self.saved, self.networks, folder, overwrite, with_encoders)

    def _answers(self, batch: PatchBatch, alarm: Alarm) -> Iterator[Inspection]:
        found: Iterator[tuple] = iter([])
        if batch.tokens:
            scores, patch_scores = self.detector.score(batch.tokens)
            p_values = alarm.p_values(scores)
            found = zip(scores.tolist(), p_values.tolist(), batch.sizes, patch_scores.cpu().numpy(), strict=True)
        threshold = alarm.threshold
        for item, error in zip(batch.items, batch.errors, strict=True):
            path = str(item) if isinstance(item, Path) else None
            if error is not None:
                yield Inspection(path, error=error)
                continue
            score, p_value, size, grid = next(found)
            yield Inspection(path, score, p_value, score > threshold, threshold, alarm.calibrated, size, grid)
