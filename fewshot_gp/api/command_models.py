"""Opening each kind of saved model with the options of a command."""

import re
from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from fewshot_gp.api.classifier import ImageClassifier
from fewshot_gp.api.image_model import ImageModel
from fewshot_gp.api.inspection.inspector import Inspector
from fewshot_gp.api.options import ImageOptions
from fewshot_gp.api.tagging.tagger import Tagger
from fewshot_gp.errors import FewShotError, listing
from fewshot_gp.saved import finds_defects, gives_several_labels, model_folder, read_description


def encoder_names(words: list[str] | None) -> list[str]:
    """Return the names in the `words` of `--encoders`, which may also be written as `[first, second]`."""
    return [name.strip() for word in words or () for name in word.strip("[]").split(",")]


def is_detector(folder: Path) -> bool:
    """Return whether the saved model in `folder`, or that of the run there, finds defects."""
    return finds_defects(read_description(model_folder(folder)))


def is_multi_label(folder: Path) -> bool:
    """Return whether the saved model in `folder`, or that of the run there, gives an image several labels."""
    return gives_several_labels(read_description(model_folder(folder)))


def refuse_options(options: Namespace, names: Iterable[str], model: str) -> None:
    """Refuse any of the options with these `names` that was given, since the `model` has no use for it."""
    values = {name: getattr(options, name, None) for name in names}
    given = [f"--{name}" for name, value in values.items() if value is not None and value is not False]
    if given:
        raise FewShotError(f"{listing(given)} cannot be used with {model}. Leave that out.")


def require_classifier(folder: Path, command: str) -> None:
    """Refuse the saved model in `folder` unless it gives each image one class, as the `command` needs."""
    description = read_description(model_folder(folder))
    if finds_defects(description) or gives_several_labels(description):
        raise FewShotError(f"{command} needs a model that gives each image one class, and not {description['method']}.")


def parsed_shares(words: list[str] | None) -> dict[str, float] | None:
    """Return the shares in the `words` of `--shares`, such as `healthy=0.8` or `rust=15%`, or None without any."""
    if not words:
        return None
    shares = {}
    for word in words:
        for pair in re.split(r"(?<=[\d%]),\s*(?=.*=)", word.rstrip(",")):
            found = re.fullmatch(r"(.+)=\s*(\d*\.?\d+)(%?)", pair)
            if found is None or found[1] in shares:
                raise FewShotError(f"--shares takes each class once, as in healthy=0.8 rust=0.2, and not {word}.")
            shares[found[1]] = float(found[2]) / (100 if found[3] else 1)
    return shares


def ready_model(folder: Path, encoders: list[str] | None, support: list[Path] | None, **options: Any) -> ImageModel:
    """Open a saved classifier for a command.

    Args:
        folder: The model's folder, or that of its run.
        encoders: The words of `--encoders`, if it was given.
        support: An episodic model's class folders or label files.
        **options: Those of `ImageClassifier`.
    """
    classifier = ImageClassifier.load(folder, encoder_names(encoders), lazy=True, **options)
    if classifier.is_episodic and support is None:
        raise FewShotError("An episodic model takes its classes from --support: class folders, or a CSV file.")
    if support is not None and not classifier.is_episodic:
        raise FewShotError(
            "--support is for episodic models, and this one has its classes. Remove it, or train on those images."
        )
    return classifier.model if support is None else classifier.fit(support).model


def ready_detector(options: Namespace, **reading: Any) -> Inspector:
    """Open the saved detector that a command's `options` name. `reading` are arguments of `AnomalyDetector.load`."""
    refuse_options(
        options, ("support", "together", "coverage", "abstain_rate", "max_error", "shares"), "a detector of defects"
    )
    chosen = ImageOptions.of(encoder_names(options.encoders), **reading)
    return Inspector.load(options.model, chosen).with_rate(options.false_alarm_rate)


def ready_tagger(options: Namespace, **reading: Any) -> Tagger:
    """Open the saved model of several labels that a command's `options` name. `reading` are `ImageClassifier`'s."""
    unused = "support", "together", "coverage", "abstain_rate", "max_error", "shares", "false_alarm_rate"
    refuse_options(options, unused, "a model of several labels")
    image_options = ImageOptions.of(encoder_names(options.encoders), **reading)
    return Tagger(ImageModel.load(options.model, image_options, lazy=True))


def reading_options(options: Namespace) -> dict[str, Any]:
    """Return those of a command's `options` that say how a saved model reads images."""
    names = "device", "batch_size", "cache_dir", "skip_unreadable", "precision", "plane"
    return {name: getattr(options, name) for name in names if hasattr(options, name)}
