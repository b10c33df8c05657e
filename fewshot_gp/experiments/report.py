"""Writing the tables and figures that compare many runs."""

import logging
import textwrap
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from fewshot_gp.errors import FewShotError, listing, suggestion
from fewshot_gp.evaluation import plots
from fewshot_gp.experiments.by_shots import ShotsRow, by_shots, name_rows
from fewshot_gp.experiments.grouping import MAIN_METRICS, Experiment, LeftOut, gather
from fewshot_gp.experiments.published import compare
from fewshot_gp.experiments.report_files import MARK, MARKDOWN, check_report_folder, replace_report
from fewshot_gp.experiments.tables import Cell, ResultTable, Value, latex_of

log = logging.getLogger(__name__)

_USUAL_METRICS = {
    "accuracy": ("accuracy", "ece", "ece_raw", "nll", "brier", "set_coverage", "set_size"),
    "auroc": ("auroc", "average_precision", "pixel_auroc", "catches", "false_alarms"),
    "mean_average_precision": ("mean_average_precision", "precision", "recall", "ece"),
}
_OUTLIER_METRICS = (
    "auroc_variance",
    "fpr95_variance",
    "auroc_confidence",
    "fpr95_confidence",
    "abstained",
    "accuracy",
    "ece",
)
_FIRST_COLUMNS = ["data", "shots", "method"]
_MOST_DIAGRAMS = 60


def write_report(
    paths: Sequence[Path],
    out: Path,
    metrics: Sequence[str] | None = None,
    table_metric: str | None = None,
    against: str | None = None,
    names: Mapping[str, str] | None = None,
) -> str:
    """Write tables and figures that compare runs.

    They replace an earlier report, whose edited files are kept under other names.

    Args:
        paths: Run folders, or folders that hold them at any depth.
        out: The report's folder.
        metrics: The columns of the table of results. By default, the usual ones for such runs.
        table_metric: The metric in the table of methods by shots. By default, the first of those.
        against: The row of that table from which each other row's paired difference is given.
        names: New names for that table's rows, by their old names.

    Returns:
        The tables as Markdown.
    """
    check_report_folder(out)
    experiments, left_out = gather(paths)
    if not experiments:
        raise FewShotError("No run has finished." + "".join(f"\n  {folder}: {why}" for folder, why in left_out))
    known = {key for experiment in experiments for run in experiment.runs.values() for key in run.metrics}
    unknown = [metric for metric in (*(metrics or ()), table_metric) if metric and metric not in known]
    if unknown:
        raise FewShotError(f"No run has the metric {listing(unknown)}.{suggestion(unknown[0], known)}")
    rows = name_rows(experiments, names or {})
    usual = _usual_metrics(experiments)
    paper_tables = by_shots(experiments, rows, table_metric or usual[0], against)
    return _write(
        out, paper_tables, _other_tables(experiments, metrics or usual, left_out), _figures(experiments, rows)
    )


def write_grid_report(folders: Sequence[Path], out: Path) -> str:
    """Write the default report on a grid's tasks, even if all that it can do is list why they failed.

    Args:
        folders: The tasks' run folders, which need not exist.
        out: The report's folder.

    Returns:
        The tables as Markdown.
    """
    experiments, left_out = gather(folders, if_absent="It has not started.")
    rows = name_rows(experiments, {})
    usual = _usual_metrics(experiments)
    paper_tables = by_shots(experiments, rows, usual[0], None)
    figures = _figures(experiments, rows) if experiments else {}
    return _write(out, paper_tables, _other_tables(experiments, usual, left_out), figures)


def _usual_metrics(experiments: Sequence[Experiment]) -> list[str]:
    """Return the metrics that suit the kinds of run among the `experiments`, with a main one first."""
    kinds = [main for main in MAIN_METRICS if any(main in x.first_run.metrics for x in experiments)] or MAIN_METRICS[:1]
    return [*dict.fromkeys(metric for kind in kinds for metric in _USUAL_METRICS[kind]), "fit_seconds"]


def _write(
    out: Path, paper_tables: list[ResultTable], other_tables: list[ResultTable], figures: dict[str, bytes]
) -> str:
    """Write the report's files, and return the tables as Markdown."""
    tables = [table for table in (*paper_tables, *other_tables) if table.rows]
    markdown = "\n".join(table.markdown() for table in tables)
    files: dict[str, str | bytes] = {
        MARKDOWN: MARK + markdown + "".join(f"\n![{name}]({name}.png)\n" for name in figures),
        "results.tex": latex_of(tables),
        "by_shots.tex": latex_of(paper_tables),
    }
    for table in tables:
        files[f"{table.name}.csv"] = "\ufeff" + table.csv()  # Without the byte-order mark, Excel garbles accents.
    for name, png in figures.items():
        files[f"{name}.png"] = png
    replace_report(out, files)
    return markdown


def _other_tables(experiments: list[Experiment], metrics: Sequence[str], left_out: LeftOut) -> list[ResultTable]:
    """Return all tables but those of methods by shots."""
    reasons: list[list[Cell]] = [[str(folder), why] for folder, why in left_out]
    return [
        _results(experiments, metrics),
        _outliers(experiments),
        *_published(experiments),
        ResultTable("left_out", "Left out", "These count in no figure above.", ["folder", "reason"], reasons),
    ]


def _first_cells(experiment: Experiment) -> list[Cell]:
    return [experiment.task["title"], experiment.shots, experiment.label]


def _values(experiment: Experiment, metrics: Sequence[str]) -> list[Cell]:
    cells: list[Cell] = []
    for metric in metrics:
        summary = experiment.summary(metric)
        cells.append(None if summary is None else Value(metric, *summary))
    return cells


def _results(experiments: list[Experiment], metrics: Sequence[str]) -> ResultTable:
    rows = [[*_first_cells(e), str(len(e.runs)), *_values(e, metrics)] for e in experiments]
    caption = "Mean ± standard deviation over seeds. Accuracies and other shares are in percent."
    return ResultTable("results", "Results", caption, [*_FIRST_COLUMNS, "seeds", *metrics], rows)


def _outliers(experiments: list[Experiment]) -> ResultTable:
    rows = []
    for experiment in experiments:
        for key in experiment.first_run.metrics:
            stage, _, name = key.rpartition("/")
            if stage and name == "abstained":  # Every set of outliers has this metric.
                values = _values(experiment, [f"{stage}/{metric}" for metric in _OUTLIER_METRICS])
                rows.append([*_first_cells(experiment), stage.removeprefix("ood/"), *values])
    columns = [*_FIRST_COLUMNS, "outliers", *_OUTLIER_METRICS]
    return ResultTable("outliers", "Outliers", "Mean ± standard deviation over seeds.", columns, rows)


def _published(experiments: list[Experiment]) -> list[ResultTable]:
    """Return a table that compares results with published ones, and one of experiments whose protocol differs."""
    alike: list[list[Cell]] = []
    unlike: list[list[Cell]] = []
    for experiment in experiments:
        pairs, reasons = compare(experiment)
        for source, metric, ours, theirs in pairs:
            difference = Value(metric, ours.mean - theirs.mean, signed=True)
            alike.append([*_first_cells(experiment), metric, ours, theirs, difference, source])
        if reasons:
            unlike.append([*_first_cells(experiment), " ".join(reasons)])
    caption = "Ours is the mean over seeds. On both sides, any ± is the standard deviation over 5 batches of episodes."
    return [
        ResultTable(
            "published",
            "Beside published figures",
            caption,
            [*_FIRST_COLUMNS, "metric", "ours", "published", "difference", "source"],
            alike,
        ),
        ResultTable(
            "unlike_published",
            "Not beside published figures",
            "A paper has these tasks, by another protocol.",
            [*_FIRST_COLUMNS, "difference"],
            unlike,
        ),
    ]


def _figures(experiments: list[Experiment], rows: Sequence[ShotsRow]) -> dict[str, bytes]:
    """Return each figure as a PNG file, by name."""
    lines: dict[str, dict[str, list[tuple[int, float, float]]]] = defaultdict(lambda: defaultdict(list))
    diagrams = []
    for experiment, row in zip(experiments, rows, strict=True):
        title = experiment.task["title"]
        accuracy = experiment.summary("accuracy")
        if accuracy is None:
            continue
        if isinstance(experiment.task["shots"], int):
            mean, spread = accuracy
            lines[_short(title, 45)][str(row)].append((experiment.task["shots"], mean, spread or 0))
        heading = f"{_short(title, 28)}, shots: {experiment.shots}\n{textwrap.fill(str(row), 38, max_lines=2)}"
        diagrams.append((heading, _mean_reliability(experiment)))
    figures = {}
    if lines:
        figures["accuracy_by_shots"] = plots.accuracy_by_shots(lines)
    if len(diagrams) > _MOST_DIAGRAMS:
        log.warning(f"reliability.png shows the first {_MOST_DIAGRAMS} of {len(diagrams):,} experiments.")
    if diagrams:
        figures["reliability"] = plots.reliability(diagrams[:_MOST_DIAGRAMS], columns=4)
    return figures


def _mean_reliability(experiment: Experiment) -> list[list[float]]:
    """Average the seeds' reliability curves: each bin's image count, mean confidence and accuracy."""
    curves = np.array([run.curves["reliability"] for run in experiment.runs.values()])  # [seeds, 3, bins]
    counts = curves[:, 0].sum(0)
    means = (curves[:, :1] * curves[:, 1:]).sum(0) / counts.clip(1)
    # Seeds share their test images, so the sum of their counts would claim more images than there are.
    return np.vstack([counts / len(curves), means]).tolist()


def _short(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 1] + "…"
