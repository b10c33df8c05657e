"""How good a run's model is and what to do next, in everyday words, for the top of its summary and its report."""

import shlex
from collections.abc import Mapping
from typing import Any

from fewshot_gp.models.anomaly.p_values import images_needed
from fewshot_gp.saved import finds_defects, gives_several_labels

# Below this accuracy, or with an interval wider than this, more labels are the usual remedy.
_GOOD_ACCURACY = 0.9
_WIDE_INTERVAL = 0.15


def verdict(metrics: Mapping[str, float], model: Mapping[str, Any], place: str, doubted_labels: int = 0) -> list[str]:
    """Return two short paragraphs: how good the model is, and what to do next.

    Args:
        metrics: The contents of the run's `metrics.json`.
        model: The contents of its `model.json`.
        place: The run's folder, as a command would name it.
        doubted_labels: The number of training images that look mislabelled.
    """
    if finds_defects(model):
        return inspection_verdict(metrics, place)
    if gives_several_labels(model):
        return multi_label_verdict(metrics, place)
    is_episodic = "backbone" in model["settings"]
    advice = []
    if doubted_labels:
        count = "One training image looks" if doubted_labels == 1 else f"{doubted_labels:,} training images look"
        advice.append(f"{count} mislabelled, so start with those that review.csv lists.")
    if "independent_images" in metrics:
        if metrics.get("balanced_accuracy", 1) < _GOOD_ACCURACY:
            advice.append("To improve it, add labelled images, first to the classes that it gets wrong most.")
        elif metrics["accuracy_high"] - metrics["accuracy_low"] > _WIDE_INTERVAL:
            advice.append("More labelled images would show more exactly how good it is.")
    advice.append(_how_to_use(model, is_episodic, place))
    return [" ".join(_how_good(metrics, is_episodic)), " ".join(advice)]


def inspection_verdict(metrics: Mapping[str, float], place: str) -> list[str]:
    """Return two short paragraphs on a detector with these `metrics`: how good it is, and how to use it at `place`."""
    sentences = []
    if "catches" in metrics:
        sentences.append(f"It caught {metrics['catches']:.0%} of {metrics['bad_images']:,} defective test images.")
    if "false_alarms" in metrics:
        sentences.append(f"It flagged {metrics['false_alarms']:.0%} of {metrics['good_images']:,} good test images.")
    needed = images_needed(metrics["false_alarm_rate"])
    advice = "" if metrics["independent_images"] >= needed else f"Give it {needed} good images or more, if you can. "
    command = f"fewshot-gp predict {shlex.quote(place)} NEW_IMAGES --out answers.html"
    return [
        " ".join(sentences) or "There are no test images, so the model has not been measured.",
        f"{advice}To inspect new images, run: {command}",
    ]


def multi_label_verdict(metrics: Mapping[str, float], place: str) -> list[str]:
    """Return two short paragraphs on a model of several labels: how good it is, and how to use it at `place`."""
    if "recall" in metrics:
        how_good = (
            f"On average over the labels, it found {metrics['recall']:.0%} of the test images that have one, "
            f"and was right {metrics['precision']:.0%} of the times that it gave one."
        )
    else:
        how_good = "No test image has a label, so the model has not been measured on new images."
    return [how_good, f"To label new images, run: fewshot-gp predict {shlex.quote(place)} NEW_IMAGES --out answers.csv"]


def _how_good(metrics: Mapping[str, float], is_episodic: bool) -> list[str]:
    sentences = []
    if "accuracy" not in metrics:
        sentences.append("The model could not be tested.")
    elif is_episodic:
        accuracy = _percent(metrics["accuracy"])
        sentences.append(f"On classes that it has never seen, the model was right on {accuracy} of the images.")
    else:
        tested = "held-out" if "cross_validation_folds" in metrics else "test"
        sentences.append(f"The model was right on {_percent(metrics['accuracy'])} of the {tested} images.")
    if "accuracy_low" in metrics and not is_episodic:
        expected = f"{_percent(metrics['accuracy_low'])} to {_percent(metrics['accuracy_high'])}"
        sentences.append(f"On new images like these, with all classes equally common, expect {expected} to be right.")
    if "accuracy" not in metrics:
        return sentences
    if not metrics["abstained"]:
        sentences.append("It flagged none for a person to look at.")
    elif "accuracy_answered" not in metrics:
        sentences.append("It flagged all of them for a person to look at.")
    else:
        sentences.append(
            f"It flagged {_percent(metrics['abstained'])} for a person to look at, "
            f"and was right on {_percent(metrics['accuracy_answered'])} of the others."
        )
    return sentences


def _how_to_use(model: Mapping[str, Any], is_episodic: bool, place: str) -> str:
    command = f"fewshot-gp predict {shlex.quote(place)} NEW_IMAGES"
    if is_episodic:
        return f"To classify images from a few examples of each class, run: {command} --support CLASS_FOLDERS"
    if model["encoders"] and all(encoder["weights_sha256"] for encoder in model["encoders"]):
        return f"To label new images, run: {command} --out predictions.csv"
    return f"To test it on another feature file, run: fewshot-gp evaluate {shlex.quote(place)} FILE.npz --out FOLDER"


def _percent(share: float) -> str:
    """Format a fraction as a whole percentage, but with one decimal near 0% and 100%, so as not to round to them."""
    if 0 < share < 0.01 or 0.99 < share < 1:
        return f"{min(max(share, 0.001), 0.999):.1%}"
    return f"{share:.0%}"
