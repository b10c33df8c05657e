"""Fitting a model of several labels on images, or adding images and labels to a fitted one."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from fewshot_gp._util.files import Place
from fewshot_gp.api.image_model import ImageModel
from fewshot_gp.api.options import ImageOptions
from fewshot_gp.api.tagging.tagger import Tagger
from fewshot_gp.calibration.groups import joined, numbered, with_near_copies
from fewshot_gp.data.own.tagged import TaggedImages
from fewshot_gp.encoders.presets import PATCH_ENCODER
from fewshot_gp.encoders.registry import middle_layers, prior_encoder, split_tap
from fewshot_gp.errors import FewShotError, listing
from fewshot_gp.features import prompts
from fewshot_gp.features.extractor import FeatureExtractor
from fewshot_gp.features.networks import Networks
from fewshot_gp.images.augmentations import AUGMENTATIONS
from fewshot_gp.models.multi_label.evidence import Tagged
from fewshot_gp.models.multi_label.predictor import MultiLabelPredictor, Roles
from fewshot_gp.records import Examples, Features, ImageRecord
from fewshot_gp.saved import SavedModel

log = logging.getLogger(__name__)

MOST_IMAGES = 5000
_UPRIGHT = [view for view in AUGMENTATIONS if view.is_upright]  # A label may depend on an image's orientation.


class _Row(NamedTuple):
    """One training image. `group` is its group in the model that it comes from, if any."""

    record: ImageRecord
    encoded: Sequence[Tensor]
    views: Sequence[Tensor]
    targets: Tensor
    sketch: Tensor | None = None
    group: int | None = None


def with_grid(encoders: Sequence[str]) -> list[str]:
    """Return the names of the `encoders`, with the tap for local evidence if they include the default DINOv2."""
    if PATCH_ENCODER in encoders and not any(split_tap(name)[0] == "grid" for name in encoders):
        return [*encoders, f"grid:{PATCH_ENCODER}"]
    return list(encoders)


def admit(images: int) -> None:
    """Refuse more training `images` than a model of several labels takes, before they are decoded."""
    if images > MOST_IMAGES:
        raise FewShotError(f"A model of several labels takes {MOST_IMAGES:,} images, and not {images:,}. Give fewer.")


def require_learnable(targets: Tensor) -> None:
    """Refuse `targets` [N, C] from which nothing can be learnt."""
    if not (targets == 1).any():
        raise FewShotError("No image has any label. Give some that have.")
    if not (targets == 0).any():
        raise FewShotError(
            "No image is known to lack a label. Give some without it. In columns of 0 and 1, write 0 where a label "
            "is absent, since an empty cell means unknown."
        )


@torch.inference_mode(False)
def learn_tags(
    options: ImageOptions,
    networks: Networks,
    new: TaggedImages,
    names: Sequence[str] = (),
    sentences: Place | None = None,
    before: Tagger | None = None,
) -> Tagger:
    """Encode images, and fit the model.

    Args:
        options: How images are read and encoded.
        networks: The frozen encoders.
        new: The images. What they say of an image that `before` has replaces what that knew.
        names: Labels that no image has, and that are known by their names alone.
        sentences: A JSON file with sentences for each new label, to use instead of the templates.
        before: A model whose images and labels are kept. Its images count as lacking any new label.
    """
    old = None if before is None else before.model.saved
    labels = sorted({*(old.classes if old else ()), *new.labels(), *names})
    targets = new.targets(labels)
    if old is None:
        require_learnable(new.targets(new.labels()))
    scorer = prior_encoder(networks.names)
    if names and scorer is None:
        raise FewShotError(f"The labels {listing(names)} have no images, and reading names needs an open_clip encoder.")
    templates = old.templates if old else None if sentences else list(options.templates)
    unread = [label for label in labels if scorer is not None and (old is None or label not in old.classes)]
    texts = _prompts(unread, templates, sentences, scorer)

    fitted = None if old is None else old.encoding
    settings = options.data.reading.resolve(options.device, fitted, training_range=new.images.pixel_range())
    settings = replace(settings, plain_gelu=networks.plain_gelu)
    extractor = FeatureExtractor.for_fitting(networks, settings, options.data, options.device, options.batch_size)
    grid = next((number for number, name in enumerate(networks.names) if split_tap(name)[0] == "grid"), None)
    rows = {} if before is None else _rows_of(before, labels)
    for row in _encoded(new, targets, extractor, grid):
        if (known := rows.get(row.record.pixels_sha256)) is not None:
            row = known._replace(targets=row.targets.where(~row.targets.isnan(), known.targets))
        rows[row.record.pixels_sha256] = row
    embeddings = None
    if scorer is not None:
        read = (
            {}
            if old is None or old.text_embeddings is None
            else dict(zip(old.classes, old.text_embeddings, strict=True))
        )
        if unread:
            read.update(zip(unread, extractor.class_embeddings(scorer, texts), strict=True))
        embeddings = torch.stack([read[label].to(options.device) for label in labels])
    extractor.free_device()

    ordered = [rows[digest] for digest in sorted(rows, key=str)]
    train = _training_set(ordered, grid, options.device)
    require_learnable(train.targets)
    cosines = Features.with_prior(train.encoded, scorer, embeddings).prior
    predictor = MultiLabelPredictor.fit(train, Roles(middle_layers(networks.names), grid), cosines)
    if untested := [label for label, tested in zip(labels, predictor.link.is_tested, strict=True) if not tested]:
        log.warning(
            f"The probabilities of {listing(untested)} are uncalibrated. "
            "A label needs two independent images that have it, and two that lack it."
        )
    saved = SavedModel(
        predictor.kind,
        predictor,
        labels,
        list(networks.records),
        scorer,
        embeddings,
        images=[row.record for row in ordered],
        templates=templates,
        encoding=extractor.origin.encoding,
    )
    return Tagger(ImageModel(saved, networks, options, None, None if before is None else before.model.folder))


def _prompts(labels: list[str], templates: list[str] | None, file: Place | None, scorer: int | None) -> list[list[str]]:
    if file and scorer is None:
        raise FewShotError("The key sentences needs an open_clip encoder, which reads them. Add one, or unset it.")
    if not labels:
        return []
    if file:
        return prompts.from_file(Path(file).expanduser().absolute(), labels)
    if templates is None:
        raise FewShotError(f"This model's labels have sentences. Give a file of them for {listing(labels)} too.")
    return prompts.from_templates(templates, labels)


def _rows_of(model: Tagger, labels: list[str]) -> dict[str | None, _Row]:
    """Return a model's images by their digests, with targets for all of the `labels`."""
    train = model.predictor.train
    targets = torch.zeros(len(train.targets), len(labels))
    targets[:, [labels.index(label) for label in model.labels]] = train.targets.cpu()
    return {
        record.pixels_sha256: _Row(
            record, [x[n] for x in train.encoded], [x[n] for x in train.views], targets[n], None, int(train.groups[n])
        )
        for n, record in enumerate(model.model.saved.images)
    }


def _encoded(new: TaggedImages, targets: Tensor, extractor: FeatureExtractor, grid: int | None) -> list[_Row]:
    if not new.tags:
        return []
    features = extractor.transform(new.images)
    encoded = features.examples.features.encoded
    views = list(extractor.views(new.images.images, encoded, _UPRIGHT) or ())
    if grid is not None:
        views[grid] = views[grid][:, :0]
    extractor.report()
    return [
        _Row(record, [x[n] for x in encoded], [x[n] for x in views], targets[n], features.sketches[n])
        for n, record in enumerate(features.records)
    ]


def _training_set(rows: Sequence[_Row], grid: int | None, device: torch.device) -> Tagged:
    """Stack the rows, and put near copies into one group."""
    encoders = range(len(rows[0].encoded))
    encoded = [torch.stack([row.encoded[n].cpu().float() for row in rows]) for n in encoders]
    views = [torch.stack([row.views[n].cpu().float() for row in rows]) for n in encoders]
    targets = torch.stack([row.targets for row in rows])
    whole = Features(tuple(x for number, x in enumerate(encoded) if number != grid))
    if not whole.encoded:
        raise FewShotError("A grid gives only local evidence. Add the encoder that it is read from.")
    combinations = targets.nan_to_num().unique(dim=0, return_inverse=True)[1]  # Copies have the same labels.
    examples = Examples(
        whole, combinations, int(combinations.max()) + 1, groups=numbered([x.record.group for x in rows])
    )
    first: dict[int, int] = {}
    pairs = [(first.setdefault(row.group, n), n) for n, row in enumerate(rows) if row.group is not None]
    examples = joined(examples, torch.tensor([x for x in pairs if x[0] != x[1]], dtype=torch.long).view(-1, 2).mT)
    groups = with_near_copies(examples, [row.sketch for row in rows]).group_numbers()
    return Tagged([x.to(device) for x in encoded], [x.to(device) for x in views], targets.to(device), groups.to(device))
