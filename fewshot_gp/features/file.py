"""Reading the `.npz` feature file, which holds the features, labels and zero-shot scores of a data set."""

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch

from fewshot_gp.calibration.groups import numbered
from fewshot_gp.data.image_set import STAGES
from fewshot_gp.data.outliers import UNKNOWN, match_classes
from fewshot_gp.errors import FewShotError, brief, listing, suggestion
from fewshot_gp.models.inputs import as_features, as_views, require_alike
from fewshot_gp.records import Examples, Features

FORMAT_VERSION = 1


def read_feature_file(path: Path, encoders: list[str] | None) -> tuple[dict[str, Examples], list[str], list[str]]:
    """Read and check a feature file.

    Args:
        path: The `.npz` file.
        encoders: The names of the encoders whose features to read. With None, all in the file, sorted by name, except
            that `centre:` and `early:` come last.

    Returns:
        The examples of each stage that the file has (`train`, `val`, `test`), the class names, and the names of the
        encoders that were read.

    Raises:
        FewShotError: If the file is missing, damaged or inconsistent.
    """
    if not path.is_file():
        raise FewShotError(f"There is no feature file {path}. Give an .npz file as --data.path.")
    with _opened(path) as arrays:
        return _read(arrays, encoders)


def read_outlier_file(path: Path | str, encoders: list[str], classes: list[str], like: Features) -> Examples:
    """Read the test rows of a feature file as outliers for a model.

    Args:
        path: The `.npz` file. A string is the name of a data set of images, and is refused.
        encoders: The names of the model's encoders, whose features are read.
        classes: The model's class names.
        like: The model's training features. The outliers must have the same widths, and a prior if these have one.

    Returns:
        The rows. A label is the position in `classes` of the class with the same name, or `UNKNOWN`.
    """
    if isinstance(path, str) or not path.is_file():
        raise FewShotError(f"A run on a feature file has no encoder for the images of {path}. List feature files.")
    with _opened(path) as arrays:
        keys = [f"test_features_{name}" for name in encoders]
        _require(arrays, keys)
        file_classes = arrays["classes"].astype(str).tolist() if "classes" in arrays else None
        if like.prior is not None and ("test_prior" not in arrays or file_classes not in (None, classes)):
            raise FewShotError(
                "test_prior must hold zero-shot scores of the model's own classes, since the model has a prior. "
                "Add those, and leave out any other classes."
            )
        prior = None if like.prior is None else arrays["test_prior"]
        labels = None
        if file_classes and "test_labels" in arrays:
            labels = _labels(arrays["test_labels"], "test_labels", file_classes)
        rows = None if labels is None else len(labels)
        features = as_features({key: arrays[key] for key in keys}, prior, len(classes), rows, "test_prior")
        require_alike(features, like, keys)
    if labels is None or file_classes is None:
        return Examples(features, torch.full((features.rows,), UNKNOWN), len(classes))
    return Examples(features, torch.tensor(match_classes(file_classes, classes))[labels], len(classes))


@contextmanager
def _opened(path: Path) -> Iterator[dict[str, np.ndarray]]:
    """Yield a file's arrays, and put its path before any `FewShotError` that is raised inside."""
    if not zipfile.is_zipfile(path):
        raise FewShotError(f"{path} is not an .npz file, or is cut short. Write it with numpy.savez.")
    try:
        with np.load(path, allow_pickle=False) as file:
            arrays = dict(file)
    except (ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise FewShotError(
            f"Cannot read {path}: {brief(error)}. Store numbers and strings, not Python objects."
        ) from error
    try:
        yield arrays
    except FewShotError as error:
        raise FewShotError(f"In {path}: {error}") from error


def _read(arrays: dict[str, np.ndarray], chosen: list[str] | None) -> tuple[dict[str, Examples], list[str], list[str]]:
    present = sorted(key.removeprefix("train_features_") for key in arrays if key.startswith("train_features_"))
    # Several baselines use only the first encoder, which should be CLIP and not a part of another network.
    # No other name may move, since a model that was fitted on a file expects its encoders in the same order.
    present.sort(key=lambda name: name.startswith(("centre:", "early:")))
    if unknown := [name for name in chosen or () if name not in present]:
        raise FewShotError(f"data.encoders asks for {listing(unknown)}, but the file has {listing(present)}.")
    names = chosen or present or ["<name>"]
    stages = [stage for stage in STAGES if stage != "val" or any(key.startswith("val_") for key in arrays)]
    if arrays.get("format_version", 1) > FORMAT_VERSION:
        raise FewShotError("it was written by a newer fewshot_gp. Upgrade fewshot_gp.")
    if "test_labels" in arrays and arrays["test_labels"].shape == (0,):
        stages.remove("test")
    has_prior = any(f"{stage}_prior" in arrays for stage in stages)
    parts = ["labels", *(f"features_{name}" for name in names)]
    if has_prior:
        parts.append("prior")
    needed = ["classes", *(f"{stage}_{part}" for stage in stages for part in parts)]
    _require(arrays, needed)
    if arrays["classes"].ndim != 1 or len(arrays["classes"]) < 2:
        raise FewShotError("classes must list at least two class names.")
    classes = arrays["classes"].astype(str).tolist()

    examples: dict[str, Examples] = {}
    for stage in stages:
        labels = _labels(arrays[f"{stage}_labels"], f"{stage}_labels", classes)
        keys = [f"{stage}_features_{name}" for name in names]
        encoded = {key: arrays[key] for key in keys}
        features = as_features(encoded, arrays.get(f"{stage}_prior"), len(classes), len(labels), f"{stage}_prior")
        groups = arrays.get(f"{stage}_groups")
        if groups is not None and groups.shape != labels.shape:
            raise FewShotError(f"{stage}_groups must have one entry a row, not the shape {list(groups.shape)}.")
        group_numbers = numbered([] if groups is None else groups.tolist())
        views = as_views({key: arrays.get(key) for key in (f"{stage}_views_{name}" for name in names)}, features)
        examples[stage] = Examples(features, labels, len(classes), None, group_numbers, views)
        require_alike(features, examples["train"].features, list(encoded))
    return examples, classes, names


def _require(arrays: dict[str, np.ndarray], needed: list[str]) -> None:
    if absent := [key for key in needed if key not in arrays]:
        near = suggestion(absent[0], set(arrays) - set(needed))
        raise FewShotError(f"the arrays {listing(absent)} are missing.{near}")


def _labels(values: np.ndarray, key: str, classes: list[str]) -> torch.Tensor:
    """Return labels as positions in `classes`. The `values` are such positions already, or class names."""
    if values.ndim != 1:
        raise FewShotError(f"{key} must have the shape [rows], not {list(values.shape)}.")
    named = values.dtype.kind in "SU"
    if named and len(set(classes)) < len(classes):
        raise FewShotError(f"two classes share a name, so {key} must hold positions in classes, not names.")
    column: dict[object, int] = {name if named else position: position for position, name in enumerate(classes)}
    labels = (values.astype(str) if named else values).tolist()
    for row, label in enumerate(labels):
        if label not in column:
            raise FewShotError(
                f"{key} has {label!r} in row {row}. A label is a class name, or a number from 0 to {len(classes) - 1}."
            )
    return torch.tensor([column[label] for label in labels], dtype=torch.long)
