"""The held-out figures and the `report.html` of a run that gives an image several labels."""

from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from fewshot_gp._util.permissions import closed_to
from fewshot_gp._util.templates import html_template
from fewshot_gp.api.tagging import pages
from fewshot_gp.api.tagging.answers import MultiLabelAnswer
from fewshot_gp.api.tagging.tagger import Tagger
from fewshot_gp.evaluation.multi_label_metrics import measure_labels, summarise_labels
from fewshot_gp.methods.multi_label import GPMultiLabel
from fewshot_gp.runs import contents
from fewshot_gp.runs.verdict import multi_label_verdict

_SHOWN = 12


def held_out_figures(tagger: Tagger) -> dict[str, float]:
    """Return the mean average precision of a `tagger`'s own images, each judged without its group, if any can be."""
    figures = summarise_labels(_held_out_by_label(tagger))
    return {f"held_out_{name}": x for name, x in figures.items() if name == "mean_average_precision"}


def write_multi_label_page(
    path: Path, title: str, metrics: Mapping[str, float], method: GPMultiLabel, notes: list[str]
) -> None:
    """Write the report. It embeds pictures, so only users who can read the images may read it.

    Args:
        path: The file to write.
        title: The method and the task.
        metrics: The contents of `metrics.json`.
        method: The module, after its test.
        notes: The run's warnings.
    """
    tagger = method.tagger()
    by_label: dict[str, dict[str, float]] = {}
    if method.tested:
        for key in (key for key in metrics if key.startswith("label/")):
            label, _, name = key.removeprefix("label/").rpartition("/")
            by_label.setdefault(label, {})[name] = metrics[key]
    else:
        by_label = _held_out_by_label(tagger)
    macros = pages.macros()
    thumbnails = pages.thumbnails_of(tagger)
    wrong = sorted(method.tested, key=lambda tested: -_surprise(*tested))[:_SHOWN]
    mistakes = [
        macros.card(
            answer, thumbnails.of_file(answer.path), [x for x, y in zip(tagger.labels, targets, strict=True) if y == 1]
        )
        for answer, targets in wrong
        if _surprise(answer, targets)
    ]
    page = html_template(".", "runs/multi_label.html.jinja").render(
        title=title,
        style=macros.style(),
        verdict=multi_label_verdict(metrics, "RUN_FOLDER"),
        metrics=metrics,
        notes=notes,
        is_tested=bool(method.tested),
        thresholds=tagger.thresholds,
        counts=dict(zip(tagger.labels, (tagger.predictor.train.targets == 1).sum(0).tolist(), strict=True)),
        by_label=by_label,
        mistakes=mistakes,
    )
    contents.output(path.parent, path.name).write(page, closed_to(thumbnails.files, path))


def _held_out_by_label(tagger: Tagger) -> dict[str, dict[str, float]]:
    link = tagger.predictor.link
    targets = tagger.predictor.train.targets.masked_fill(link.is_tested == 0, float("nan"))
    return measure_labels(tagger.labels, link.held_out, link.thresholds, targets)


def _surprise(answer: MultiLabelAnswer, targets: Tensor) -> float:
    """Return the largest gap between probability and target among an answer's wrong labels, or 0 without any."""
    gaps = []
    for (name, probability), target in zip(answer.probabilities.items(), targets.tolist(), strict=True):
        is_missed = target == 1 and name not in answer.labels
        is_false_alarm = target == 0 and name in answer.labels
        if is_missed or is_false_alarm:
            gaps.append(abs(probability - target))
    return max(gaps, default=0)
