"""What the embed command does with a long list of images, which it writes in parts."""

import itertools
import json
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from fewshot_gp._util.files import value_digest
from fewshot_gp.api.options import ImageOptions
from fewshot_gp.api.pile_images import SCANS_SAMPLED, settings_for
from fewshot_gp.cli.options import encoding_options
from fewshot_gp.encoders.presets import DEFAULT_ENCODERS
from fewshot_gp.encoders.registry import prior_encoder
from fewshot_gp.errors import FewShotError
from fewshot_gp.features.extractor import FeatureExtractor
from fewshot_gp.features.prompts import from_templates
from fewshot_gp.parts.listing import ImageList
from fewshot_gp.parts.working import Work
from fewshot_gp.records import Features


def class_names(options: Namespace) -> list[str]:
    """Return the names in the `--classes` of the command's `options`."""
    return [name.strip() for name in (options.classes or "").split(",") if name.strip()]


def work_of(options: Namespace, images: ImageList) -> Work:
    """Load the encoders that the `options` name, for a share of the `images`. The cache is not used."""
    given = encoding_options(options)
    chosen = ImageOptions.of(given.pop("encoders", DEFAULT_ENCODERS), **given)
    classes = class_names(options)
    scorer = prior_encoder(chosen.encoders) if classes else None
    if classes and scorer is None:
        raise FewShotError("--classes needs an encoder that reads text, such as clip_vit_b16.")
    sample = itertools.islice(images.paths(range(images.images)), 0, None, 1 + images.images // SCANS_SAMPLED)
    settings = settings_for(chosen, sample)
    networks = chosen.networks()
    extractor = FeatureExtractor.for_fitting(networks, settings, chosen.data, chosen.device, chosen.batch_size)
    texts = None if scorer is None else extractor.class_embeddings(scorer, from_templates(chosen.templates, classes))
    columns = [f"features_{name}" for name in chosen.encoders] + (["prior"] if classes else [])

    def rows(paths: Iterator[Path]) -> Iterator[list[Any]]:
        for batch in extractor.stream(paths, cache=False):
            arrays = list(batch.encoded)
            if arrays and classes:
                arrays.append(Features.with_prior(arrays, scorer, texts).prior)  # type: ignore[arg-type]
            readable = zip(*(x.numpy() for x in arrays), strict=True)
            for path, error in zip(batch.items, batch.errors, strict=True):
                features = [None] * len(columns) if error is not None else next(readable)
                yield [str(path), error, str(path.absolute()), *features]

    decisive = asdict(settings) | {"batch_size": chosen.batch_size, "classes": classes, "templates": chosen.templates}
    model = value_digest([[record.name, record.weights_sha256] for record in networks.records])
    return Work(["path", "error", "full_path", *columns], rows, model, json.loads(json.dumps(decisive)))
