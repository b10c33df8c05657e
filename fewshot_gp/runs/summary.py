"""The summary that a run prints at its end."""

import textwrap
from pathlib import Path

_WIDTH = 100


def summary(title: str, verdict: list[str], metrics: dict[str, float], notes: list[str], folder: Path) -> str:
    """Return the text that a run ends with.

    Args:
        title: Its first line.
        verdict: The paragraphs that say how good the model is, and what to do next.
        metrics: The run's metrics.
        notes: Remarks to end with.
        folder: The run's folder.
    """
    paragraphs = []
    for paragraph in verdict:
        words, has_command, command = paragraph.partition(" run: ")
        # A command gets a line of its own, and is never wrapped, so that it can be copied.
        paragraphs.append(
            f"{textwrap.fill(f'{words} run:', _WIDTH)}\n  {command}" if has_command else textwrap.fill(words, _WIDTH)
        )
    rows = [
        *(_figures(metrics) if "accuracy" in metrics else _expected(metrics)),
        *_of_a_detector(metrics),
        *_of_several_labels(metrics),
        ("time", f"{metrics['fit_seconds']:.1f} s to fit, {metrics['test_seconds']:.1f} s to test"),
        ("folder", str(folder)),
        *(("note", note) for note in notes),
    ]
    return "\n\n".join([title, *paragraphs, "\n".join(f"  {name:<10} {value}" for name, value in rows)])


def with_interval(metrics: dict[str, float], name: str) -> str:
    """Return the metric `name` as a percentage, followed by its confidence interval if it has one."""
    ends = f" ({metrics[f'{name}_low']:.1%} to {metrics[f'{name}_high']:.1%})" if f"{name}_low" in metrics else ""
    return f"{metrics[name]:.1%}{ends}"


def _expected(metrics: dict[str, float]) -> list[tuple[str, str]]:
    """Return the summary's row for the accuracy to expect on new images, as a list that is empty if it has none."""
    if "accuracy_low" not in metrics or "accuracy_ci95" in metrics:
        return []
    ends = f"{metrics['accuracy_low']:.1%} to {metrics['accuracy_high']:.1%} on new images"
    independent = (
        f", from {metrics['independent_images']:,} independent ones" if "independent_images" in metrics else ""
    )
    return [("expect", f"{ends}{independent} (90% interval, classes counting alike)")]


def _of_several_labels(metrics: dict[str, float]) -> list[tuple[str, str]]:
    """Return the summary's rows for a model of several labels an image, and none for any other model."""
    places = {
        "mean_average_precision": "the test images",
        "held_out_mean_average_precision": "held-out training images",
    }
    return [("mAP", f"{metrics[key]:.1%} on {place}") for key, place in places.items() if key in metrics]


def _of_a_detector(metrics: dict[str, float]) -> list[tuple[str, str]]:
    """Return the summary's rows for a detector of defects, and none for any other model."""
    rows = []
    if "auroc" in metrics:
        pixels = f", and {metrics['pixel_auroc']:.3f} over pixels" if "pixel_auroc" in metrics else ""
        rows.append(("AUROC", f"{metrics['auroc']:.3f} over images{pixels}"))
    if "threshold" in metrics:
        basis = f"from {metrics['independent_images']:,} independent good images"
        rows.append(
            ("threshold", f"{metrics['threshold']:.3f} for {metrics['false_alarm_rate']:.1%} false alarms, {basis}")
        )
    return rows


def _figures(metrics: dict[str, float]) -> list[tuple[str, str]]:
    """Return the summary's rows for the test metrics, each as a name and a text."""
    interval = f" ± {metrics['accuracy_ci95']:.1%} (95% interval)" if "accuracy_ci95" in metrics else ""
    folds = " (cross-validated)" if "cross_validation_folds" in metrics else ""
    rows = [("accuracy", f"{metrics['accuracy']:.1%}{interval}{folds}"), *_expected(metrics)]
    if "zero_shot_accuracy" in metrics:
        rows.append(("zero-shot", with_interval(metrics, "zero_shot_accuracy")))
    answered = (
        f"; {with_interval(metrics, 'accuracy_answered')} of the rest are right"
        if "accuracy_answered" in metrics
        else ""
    )
    return [
        *rows,
        (
            "ECE",
            f"{metrics['ece']:.3f} ({metrics['ece_raw']:.3f} before calibration), the gap of confidence to accuracy",
        ),
        ("NLL", f"{metrics['nll']:.3f}, the negative log-likelihood"),
        ("sets", f"{metrics['set_coverage']:.1%} hold the class, with {metrics['set_size']:.2f} classes on average"),
        ("abstains", f"on {metrics['abstained']:.1%}{answered}"),
        *(_outlier_row(key.removesuffix("/abstained"), metrics) for key in metrics if key.endswith("/abstained")),
    ]


def _outlier_row(stage: str, metrics: dict[str, float]) -> tuple[str, str]:
    parts = {
        "auroc_variance": "AUROC {:.3f} by variance",
        "auroc_confidence": "AUROC {:.3f} by confidence",
        "abstained": "abstains on {:.1%}",
    }
    found = [text.format(metrics[f"{stage}/{key}"]) for key, text in parts.items() if f"{stage}/{key}" in metrics]
    if f"{stage}/accuracy" in metrics:
        found.append(f"accuracy {with_interval(metrics, f'{stage}/accuracy')}")
    return "outliers", f"{stage.removeprefix('ood/')}: {', '.join(found)}"
