"""Fitting a detector on good images, or adding good and bad ones to a fitted detector."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import median
from typing import Any

import torch

from fewshot_gp._util.progress import progress
from fewshot_gp.api.inspection.inspector import Inspector, patch_extractor
from fewshot_gp.api.options import ImageOptions
from fewshot_gp.data.image_set import ImageSet
from fewshot_gp.data.own.parts import BAD, GOOD, Parts
from fewshot_gp.encoders.patches import Tokens
from fewshot_gp.encoders.settings import EncodingSettings
from fewshot_gp.errors import FewShotError, listing
from fewshot_gp.features.networks import Networks
from fewshot_gp.features.patches import Copies, PatchExtractor
from fewshot_gp.images.jogs import blotted, jogged, turned
from fewshot_gp.images.reading import UnreadableImage, read_header, read_image
from fewshot_gp.images.scans import Scans
from fewshot_gp.models.anomaly.detector import Detector
from fewshot_gp.models.anomaly.gp_detector import GPDetector
from fewshot_gp.saved import SavedModel

log = logging.getLogger(__name__)

MOST_GOOD = 5000
MOST_BAD = 500
_IMAGES_AT_ONCE = 16
_MEASURED_FOR_THE_ASPECT = 9


def admit(parts: Parts, before: Inspector | None = None) -> None:
    """Refuse too many `parts` before any is decoded. `before` is the model that they are added to, if any."""
    good = 0 if before is None else len(before.detector.groups)
    bad = 0 if before is None else len(before.saved.images) - good
    for kind, count, most in (("good", good + len(parts.good), MOST_GOOD), ("bad", bad + len(parts.bad), MOST_BAD)):
        if count > most:
            raise FewShotError(f"A detector takes at most {most:,} {kind} images, and this makes {count:,}. Use fewer.")


def require_learnable(detector: Detector, images: ImageSet, networks: Networks, options: ImageOptions) -> None:
    """Load the encoder, and refuse whatever `fit_detector` cannot be given. It has the same arguments."""
    by_class = images.by_class()
    if not by_class[GOOD]:
        raise FewShotError("There is no good image to learn from. Give a folder with at least one.")
    if by_class[BAD] and not isinstance(detector, GPDetector):
        raise FewShotError(f"{detector.method} learns from good images alone. Leave out {listing(by_class[BAD], 3)}.")
    if len(networks.names) != 1:
        raise FewShotError(f"A detector has one encoder, but it is given {listing(networks.names)}.")
    if options.data.reading.frame == "centre":
        raise FewShotError("A detector always sees the whole of an image. Leave frame unset.")
    patch_extractor(detector, networks, EncodingSettings(), options)


@torch.inference_mode(False)
def fit_detector(detector: Detector, images: ImageSet, networks: Networks, options: ImageOptions) -> Inspector:
    """Fit a detector.

    Args:
        detector: One that has its settings, and has learnt nothing.
        images: Screened images, of which the first class is good and the second bad.
        networks: The one frozen encoder.
        options: How images are read and encoded.
    """
    require_learnable(detector, images, networks, options)
    settings = options.data.reading.resolve(options.device, training_range=images.pixel_range())
    detector = replace(detector, aspect=_usual_aspect(images.by_class()[GOOD], settings.scans))
    blank = SavedModel(detector.method, detector, encoders=networks.records, encoding=settings)
    return _learn(Inspector(blank, networks, options), images)


@torch.inference_mode(False)
def add_images(before: Inspector, images: ImageSet) -> Inspector:
    """Return the model `before` with more screened `images`, of which the first class is good and the second bad."""
    if not isinstance(before.detector, GPDetector):
        raise FewShotError(f"A model of {before.saved.method} cannot learn more images. Train it again on all of them.")
    good = len(before.detector.groups)
    labels = {record.pixels_sha256: int(number >= good) for number, record in enumerate(before.saved.images)}
    known = {row: labels[found.digest] for row, found in enumerate(images.hashes) if found.digest in labels}
    if relabelled := [images.images[row] for row, label in known.items() if label != images.targets[row]]:
        raise FewShotError(f"The model has {listing(relabelled, 3)} under the other label. To relabel, fit it again.")
    if known:
        log.info(f"The model has {len(known):,} of these images already.")
    new = images.select([row for row in range(len(images)) if row not in known])
    return _learn(before, new) if new else before


def _learn(before: Inspector, images: ImageSet) -> Inspector:
    detector = before.detector
    good, bad = (images.select(rows.tolist()) for rows in images.rows_by_class())
    known = len(detector.groups)
    good_records = [*before.saved.images[:known], *good.records()]
    extractor = before.extractor
    angles = detector.turns

    with progress("Learning", "image", total=len(images)) as bar:
        for count, tokens in _tokens(extractor, good.images, lambda x: [x, *(turned(x, angle) for angle in angles)]):
            learnt = good_records[: len(detector.groups) + count]
            detector = detector.with_good(tokens, [record.group for record in learnt])
            bar.update(count)
        views = None
        if not known:
            ((_, views),) = _tokens(extractor, good.images[:1], lambda image: [*jogged(image), blotted(image)])
        detector = detector.calibrated(views)
        if isinstance(detector, GPDetector):
            for count, tokens in _tokens(extractor, bad.images, lambda image: [image]):
                detector = detector.with_bad(tokens).calibrated(None)
                bar.update(count)
    records = [*good_records, *before.saved.images[known:], *bad.records()]
    return replace(before, saved=replace(before.saved, predictor=detector, images=records))


def _tokens(extractor: PatchExtractor, images: Sequence[Any], copies: Copies) -> Iterator[tuple[int, list[Tokens]]]:
    """Yield the number of images in each batch, and the tokens of their `copies`. All must be readable."""
    for batch in extractor.batches(images, _IMAGES_AT_ONCE, copies):
        for image, error in zip(batch.items, batch.errors, strict=True):
            if error is not None:
                raise UnreadableImage(image, error)
        yield len(batch.items), batch.tokens


def _usual_aspect(images: Sequence[Any], scans: Scans) -> float:
    """Return the median ratio of width to height among the first few images. Only decoding makes one upright."""
    pictures = (read_image(x, read_header(x, scans).reduction(256), scans) for x in images[:_MEASURED_FOR_THE_ASPECT])
    aspects = [picture.width / picture.height for picture in pictures]
    if max(aspects) > 1.5 * min(aspects):
        log.warning("The good images differ in shape. All are resized to one, so crop or turn them alike if you can.")
    return median(aspects)
