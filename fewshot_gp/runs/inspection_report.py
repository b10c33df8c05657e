"""The summary and the `report.html` of a run that finds defects."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fewshot_gp._util.permissions import closed_to
from fewshot_gp._util.templates import html_template
from fewshot_gp.api.explaining.pages import Thumbnails
from fewshot_gp.api.inspection import pages
from fewshot_gp.api.inspection.inspector import Inspector, describe_threshold
from fewshot_gp.evaluation import plots
from fewshot_gp.methods.anomaly import AnomalyMethod
from fewshot_gp.runs import contents
from fewshot_gp.runs.verdict import inspection_verdict

_SHOWN = 6
_GOOD_SHOWN = 12
_THUMBNAIL = 240


def threshold_figures(model: Inspector) -> dict[str, float]:
    """Return what `metrics.json` says of the threshold of a fitted `model`."""
    detector = model.detector
    return {
        "threshold": detector.alarm().threshold,
        "false_alarm_rate": detector.false_alarm_rate,
        "independent_images": max(1, detector.good_scores().independent),
    }


def write_inspection_page(
    path: Path, title: str, metrics: Mapping[str, float], method: AnomalyMethod, notes: list[str]
) -> dict[str, bytes]:
    """Write the report. It embeds pictures, so only users who can read the images may read it.

    Args:
        path: The file to write.
        title: The method and the task.
        metrics: The contents of `metrics.json`.
        method: The module, after its test.
        notes: The run's warnings.

    Returns:
        Its figures, which show no user's image, as PNG files by name.
    """
    model = method.inspector()
    macros = pages.macros()
    thumbnails = Thumbnails(model.scans, model.example_files, _THUMBNAIL)
    least_typical = model.least_typical()
    by_score = sorted(method.tested, key=lambda tested: tested.answer.score or 0)
    shown = {
        "The good test images with the highest scores": [x.answer for x in by_score[::-1] if not x.is_bad][:_SHOWN],
        "The defective test images with the lowest scores": [x.answer for x in by_score if x.is_bad][:_SHOWN],
        "The defective test images with the highest scores": [x.answer for x in by_score[::-1] if x.is_bad][:_SHOWN],
    }
    scores: dict[str, Any] = {
        "good, held out": [score for _, score in least_typical],
        "good, tested": method.results.curves.get("good_scores"),
        "defective, tested": method.results.curves.get("bad_scores"),
    }
    figures = {"scores": plots.anomaly_scores(scores, metrics["threshold"])} if any(scores.values()) else {}
    page = html_template(".", "runs/inspection.html.jinja").render(
        title=title,
        style=macros.style(),
        verdict=inspection_verdict(metrics, "RUN_FOLDER"),
        threshold=describe_threshold(model.detector, model.detector.alarm()),
        metrics=metrics,
        notes=notes,
        plot=figures and plots.data_url(figures["scores"]),
        least_typical=[(image, thumbnails.of_example(image), score) for image, score in least_typical[:_GOOD_SHOWN]],
        sections={
            heading: [pages.card(macros, answer, pages.picture_of(answer, model.scans)) for answer in answers]
            for heading, answers in shown.items()
        },
    )
    pictured = thumbnails.files | {Path(str(answer.path)) for answers in shown.values() for answer in answers}
    contents.output(path.parent, path.name).write(page, closed_to(pictured, path))
    return figures
