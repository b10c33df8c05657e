"""Converting the JSON that FiftyOne and Label Studio export to flat records of a path and its labels."""

import ast
import json
from pathlib import Path
from typing import Any

from fewshot_gp.data.own.split_names import split_name
from fewshot_gp.errors import FewShotError

FIFTYONE_FILES = ("labels.json", "samples.json")

Label = tuple[str, ...]
"""A label as its path through a taxonomy, such as `("animal", "cat")`. A plain label is a tuple of one name."""


def is_fiftyone(content: Any) -> bool:
    """Return whether a JSON file's content is that of FiftyOne's `labels.json` or `samples.json`."""
    if not isinstance(content, dict):
        return False
    return isinstance(content.get("labels"), dict) or isinstance(content.get("samples"), list)


def fiftyone_records(content: dict[str, Any], file: Path) -> list[dict[str, Any]]:
    """Return a flat record for each image of a FiftyOne export, with its `path` and its labels.

    Args:
        content: The parsed JSON of `labels.json` or `samples.json`.
        file: The file that it came from.
    """
    if not isinstance(content.get("labels"), dict):
        return [_fiftyone_sample(sample, file) for sample in content["samples"]]
    folder = "data/" if (file.parent / "data").is_dir() else ""
    records = []
    for name, target in content["labels"].items():
        targets = target if isinstance(target, list) else [target]
        labels = [_fiftyone_class(one, content.get("classes"), name, file) for one in targets]
        path = name if Path(name).is_absolute() else folder + name
        records.append({"path": path, "label": [label for label in dict.fromkeys(labels) if label is not None]})
    return records


def label_studio_record(task: dict[str, Any]) -> dict[str, Any]:
    """Return a Label Studio task as a flat record of its data and its `label`.

    Args:
        task: One exported task. Its `predictions` come from a model, and are ignored, as are cancelled annotations.
    """
    annotations = [annotation for annotation in task["annotations"] if not annotation.get("was_cancelled")]
    values = [result.get("value", {}) for annotation in annotations for result in annotation.get("result", [])]
    labels = [value for value in values if "choices" in value or "taxonomy" in value]
    return task["data"] | {"label": labels if annotations else None}


def labels_in(cell: str) -> list[Label]:
    """Return the labels in one cell of a label file.

    Args:
        cell: One name, a list such as `["a", "b"]`, or Label Studio's `{"choices": [...]}` or `{"taxonomy": [...]}`.

    Returns:
        The distinct labels. A level of a taxonomy is left out if a label below it is there too.
    """
    if not cell.startswith(("[", "{")):
        return [(cell,)] if cell else []
    for parse in (json.loads, ast.literal_eval):
        try:
            value = parse(cell)
        except (ValueError, SyntaxError, TypeError):
            continue  # A label may be any text.
        if isinstance(value, list) or _is_label_studio_value(value):
            labels = list(dict.fromkeys(_flattened(value)))
            levels_above = {label[:depth] for label in labels for depth in range(1, len(label))}
            return [label for label in labels if label not in levels_above]
    return [(cell,)]


def _is_label_studio_value(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("choices", value.get("taxonomy")), list)


def _flattened(value: Any) -> list[Label]:
    """Return the labels in a parsed cell, which may be one name, nested lists, or a value from Label Studio."""
    if _is_label_studio_value(value):
        choices = value.get("choices", value.get("taxonomy"))
        return [tuple(map(str, choice)) if isinstance(choice, list) else (str(choice),) for choice in choices if choice]
    if isinstance(value, list):
        return [label for item in value for label in _flattened(item)]
    return [(str(value),)]


def _fiftyone_class(target: Any, classes: Any, name: str, file: Path) -> Any:
    """Return the class that a target stands for: itself, or the one at that position of the `classes`."""
    if isinstance(target, dict):
        target = target.get("label")
    if not isinstance(target, int) or not isinstance(classes, list) or not classes:
        return target
    if not 0 <= target < len(classes):
        raise FewShotError(
            f"{file} gives {name} the class number {target}, but lists {len(classes)} classes. Correct the number."
        )
    return classes[target]


def _fiftyone_sample(sample: Any, file: Path) -> dict[str, Any]:
    """Return a sample's path, split and `ground_truth`, or else a column for each of its classification fields."""
    if not isinstance(sample, dict) or "filepath" not in sample:
        raise FewShotError(f"{file} has a sample without a filepath. Export it from FiftyOne again.")
    record = {"path": sample["filepath"]}
    for field, value in sample.items():
        heading = "label" if field == "ground_truth" else field
        if isinstance(value, dict) and value.get("_cls") == "Classification":
            record[heading] = value.get("label")
        elif isinstance(value, dict) and value.get("_cls") == "Classifications":
            record[heading] = [one.get("label") for one in value.get("classifications", [])]
    for tag in sample.get("tags", []):
        if (name := split_name(tag)) and not name.rest:
            record["split"] = tag
    return record
