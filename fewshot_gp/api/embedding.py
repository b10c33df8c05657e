"""Images' features as an `.npz` file."""

import itertools
import logging
import sys
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fewshot_gp._util.files import as_paths
from fewshot_gp._util.outputs import Output
from fewshot_gp.api.classifier import ImageClassifier
from fewshot_gp.api.pile_images import PileOfImages
from fewshot_gp.data.folders import as_items
from fewshot_gp.data.own import label_table
from fewshot_gp.data.own.images import OwnImages
from fewshot_gp.encoders.registry import prior_encoder
from fewshot_gp.errors import FewShotError, listing
from fewshot_gp.features.file import FORMAT_VERSION
from fewshot_gp.features.sources import ImageSource, Request
from fewshot_gp.models.pile.state import MOST_ROWS
from fewshot_gp.records import Features

log = logging.getLogger(__name__)

TABLE_SUFFIXES = label_table.SUFFIXES


def looks_labelled(paths: Sequence[Path]) -> bool:
    """Return whether `paths` are one label file, or one folder with several folders in it."""
    if len(paths) != 1 or not paths[0].is_dir():
        return len(paths) == 1 and paths[0].suffix.lower() in label_table.SUFFIXES
    return sum(x.is_dir() and not x.name.startswith((".", "__")) for x in paths[0].iterdir()) > 1


def _columns(names: Sequence[str], features: Features) -> dict[str, Any]:
    found = {f"features_{name}": x.numpy() for name, x in zip(names, features.encoded, strict=True)}
    return found | ({} if features.prior is None else {"prior": features.prior.numpy()})


def of_labelled(path: Path, test_path: Path | Sequence[Path] | None, **options: Any) -> dict[str, Any]:
    """Encode labelled images, and return the arrays of a feature file.

    Args:
        path: Class folders, or a label file.
        test_path: Labelled test images. Without any, the arrays of the test have no rows.
        **options: Those of `ImageClassifier`.
    """
    chosen = ImageClassifier(**options).options
    templates = None if prior_encoder(chosen.encoders) is None else list(chosen.templates)
    images = OwnImages([path], as_paths(test_path))
    source = ImageSource(images, chosen.encoders, templates, batch_size=chosen.batch_size)
    task = source.load(chosen.data, Request(validation_rows=sys.maxsize, views=True), chosen.device)
    stages = {stage: own.examples for stage, own in task.sets.items()}
    stages.setdefault("test", stages["train"].select(slice(0))._replace(views=None))
    arrays: dict[str, Any] = {"classes": np.array(task.sets["train"].classes)}
    for stage, rows in stages.items():
        own = _columns(chosen.encoders, rows.features) | {"labels": rows.labels.numpy()}
        own["paths"] = np.array([str(image) for image in task.images[stage]], dtype=str)
        for name, views in zip(chosen.encoders, rows.views or (), strict=False):
            if views.shape[1]:
                own[f"views_{name}"] = views.numpy()
        if rows.groups is not None:
            own["groups"] = rows.groups.numpy()
        arrays |= {f"{stage}_{key}": x for key, x in own.items()}
    return arrays


def of_unlabelled(paths: Sequence[Path], classes: Sequence[str], **options: Any) -> dict[str, Any]:
    """Encode images without labels, and return their arrays.

    Args:
        paths: Images, or folders of them.
        classes: Names to give zero-shot scores for, if any.
        **options: Those of `ImageClassifier`.
    """
    files = [Path(str(path)) for path in itertools.islice(as_items(paths), MOST_ROWS + 1)]
    if len(files) > MOST_ROWS:
        raise FewShotError(f"An .npz file takes {MOST_ROWS:,} images. For more, give a .parquet file as --out.")
    images = PileOfImages(files, fewest=1, **options)
    if images.unreadable:
        reasons = [f"{path} ({reason})" for path, reason in images.unreadable.items()]
        log.warning(f"{len(reasons):,} images cannot be read, and have no row: {listing(reasons, 3)}.")
    features = images.features(classes)
    if classes and features.prior is None:
        raise FewShotError("--classes needs an encoder that reads text, such as clip_vit_b16.")
    arrays = _columns(images.names, features) | {"paths": np.array([*map(str, images.paths)])}
    return arrays | ({"classes": np.array(classes)} if classes else {})


def is_feature_output(file: Path) -> bool:
    """Return whether `embed` once wrote this file. A feature file that the user made has no version, or no paths."""
    try:
        with zipfile.ZipFile(file) as archive:
            names = set(archive.namelist())
    except zipfile.BadZipFile:
        return False
    return "format_version.npy" in names and not names.isdisjoint({"paths.npy", "train_paths.npy"})


def write(arrays: dict[str, Any], output: Output) -> None:
    """Write the arrays of `of_labelled` or `of_unlabelled` as an `.npz` file."""
    with output.writing() as scratch, scratch.open("wb") as stream:
        np.savez(stream, format_version=FORMAT_VERSION, **arrays)
    rows = sum(len(x) for key, x in arrays.items() if key.rpartition("_")[2] == "paths")
    kind = f"labelled images in {len(arrays['classes']):,} classes" if "train_labels" in arrays else "images"
    log.info(f"Wrote the features of {rows:,} {kind} to {output.path}.")
