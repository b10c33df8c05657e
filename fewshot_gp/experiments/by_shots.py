"""The results table as papers print it, with a row for each method and a column for each number of shots.

There is one block of rows for each data set, and one for the mean over data sets.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

from scipy.special import stdtrit

from fewshot_gp.errors import FewShotError, listing, suggestion
from fewshot_gp.experiments.grouping import MAIN_METRICS, Experiment, mean_and_spread
from fewshot_gp.experiments.names import METHOD_NAMES, network_name
from fewshot_gp.experiments.tables import Cell, ResultTable, Value, is_share

# These settings have a column, a heading or a phrase of their own, so a row's name does not list them.
_SHOWN = {"method", "backbone", "model.recipe", "data.dataset", "data.shots", "data.encoders", "data.ood_paths"}
_LOWER_IS_BETTER = ("ece", "mce", "tace", "brier", "nll", "aurc", "fpr95", "fit_seconds", "test_seconds")
_HIGHER_IS_BETTER = (
    *MAIN_METRICS,
    "pixel_auroc",
    "catches",
    "zero_shot_accuracy",
    "auroc_variance",
    "auroc_confidence",
)


class ShotsRow(NamedTuple):
    """What identifies a row of the table.

    Attributes:
        name: The method's printable name, with the settings that set it apart from other rows.
        networks: The printable names of its encoders, or of its backbone.
        method: The method's name in a config.
    """

    name: str
    networks: str
    method: str

    def __str__(self) -> str:
        return f"{self.name} on {self.networks}"


Seeds = dict[int, float]
"""A metric's value for each seed."""

Block = dict[ShotsRow, dict[str, Seeds]]
"""One data set's metric values by row, shots and seed."""


def by_shots(
    experiments: Sequence[Experiment], rows: Sequence[ShotsRow], metric: str, against: str | None
) -> list[ResultTable]:
    """Build the table of methods by shots.

    Args:
        experiments: The experiments to show.
        rows: Each experiment's row, from `name_rows`.
        metric: The metric to show.
        against: The name of a row to compare the others with, or None.

    Returns:
        The table of the metric. With `against`, also a table of each row's paired difference from that row.
    """
    order = {method: number for number, method in enumerate(METHOD_NAMES)}
    ranked = sorted(set(rows), key=lambda row: (row.networks, order.get(row.method, len(order)), row.name))
    blocks = _blocks(experiments, rows, metric)
    shots = sorted({e.shots for e in experiments}, key=lambda text: (not text.isdigit(), len(text), text))
    columns = ["data", "method", "networks", *(f"{count}-shot" if count else "tested" for count in shots)]

    unit = ", in percent" if is_share(metric) else ""
    caption = f"Mean ± standard deviation over seeds{unit}. The best of a column is bold."
    figures = _figure_lines(blocks, ranked, shots, metric)
    table = ResultTable("by_shots", f"Methods by shots: {metric}", caption, columns, figures, grouped=True)
    if against is None:
        return [table]

    reference = _choose(ranked, against)
    differences = _difference_lines(blocks, ranked, shots, metric, reference)
    if not differences:
        raise FewShotError(f"No other method shares a data set, a number of shots and a seed with {reference}.")
    unit = " (points)" if is_share(metric) else ""
    caption = (
        f"The mean difference in {metric}{unit} on the same seeds, ± its 95% interval by "
        "Student's t. The interval covers the draw of the shots, and not that of the test set."
    )
    title = f"Against {reference}"
    return [table, ResultTable("paired", title, caption, columns, differences, grouped=True, spread="ci95")]


def _figure_lines(blocks: dict[str, Block], ranked: list[ShotsRow], shots: list[str], metric: str) -> list[list[Cell]]:
    """Return the table's rows, with the mean and standard deviation over seeds in each cell."""
    lines: list[list[Cell]] = []
    for title, block in blocks.items():
        columns = []
        for count in shots:
            column = [_value(metric, block.get(row, {}).get(count)) for row in ranked]
            columns.append(_with_best(column))
        for row, *cells in zip(ranked, *columns, strict=True):
            if any(cells):
                lines.append([title, row.name, row.networks, *cells])
    return lines


def _difference_lines(
    blocks: dict[str, Block], ranked: list[ShotsRow], shots: list[str], metric: str, reference: ShotsRow
) -> list[list[Cell]]:
    """Return the table's rows, with the paired difference from the `reference` row in each cell."""
    lines: list[list[Cell]] = []
    for title, block in blocks.items():
        theirs = block.get(reference, {})
        for row in ranked:
            if row == reference or row not in block:
                continue
            cells = [paired(metric, block[row].get(count, {}), theirs.get(count, {})) for count in shots]
            if any(cells):
                lines.append([title, row.name, row.networks, *cells])
    return lines


def paired(metric: str, own: Seeds, other: Seeds) -> Value | None:
    """Return the mean difference between two methods on the same seeds, with its 95% interval.

    For the differences `d` on the n seeds that both have, this is `mean(d) ± t(0.975, n − 1) · sd(d) / √n`.

    Args:
        metric: The metric's name.
        own: The first method's values, by seed.
        other: The values to subtract, by seed.

    Returns:
        The difference, which has no interval if they share one seed. None if they share no seed.
    """
    gaps = [own[seed] - other[seed] for seed in sorted(own.keys() & other.keys())]
    if not gaps:
        return None
    mean, spread = mean_and_spread(gaps)
    half_width = None if spread is None else float(stdtrit(len(gaps) - 1, 0.975)) * spread / math.sqrt(len(gaps))
    return Value(metric, mean, half_width, signed=True)


def _value(metric: str, seeds: Seeds | None) -> Value | None:
    return Value(metric, *mean_and_spread(seeds.values())) if seeds else None


def _with_best(column: list[Value | None]) -> list[Value | None]:
    """Make the best figure bold, and any that is printed the same. A figure that is alone stays plain."""
    values = [value for value in column if value]
    if len(values) < 2:
        return column
    name = values[0].metric.rpartition("/")[2]
    if name in _HIGHER_IS_BETTER:
        best = max(values, key=lambda value: value.mean)
    elif name.startswith(_LOWER_IS_BETTER):
        best = min(values, key=lambda value: value.mean)
    else:
        return column

    def printed_mean(value: Value) -> str:
        return str(value._replace(spread=None))

    return [value and value._replace(bold=printed_mean(value) == printed_mean(best)) for value in column]


def _blocks(experiments: Sequence[Experiment], rows: Sequence[ShotsRow], metric: str) -> dict[str, Block]:
    """Return each data set's figures by its title, and then their mean. Episodic data sets have a mean of their own."""
    blocks: dict[str, Block] = defaultdict(lambda: defaultdict(dict))
    titles_by_kind: dict[bool, dict[str, None]] = defaultdict(dict)
    for experiment, row in zip(experiments, rows, strict=True):
        if experiment.summary(metric) is None:
            continue
        title = experiment.task["title"]
        blocks[title][row][experiment.shots] = {seed: run.metrics[metric] for seed, run in experiment.runs.items()}
        titles_by_kind[experiment.is_episodic][title] = None
    for is_episodic, titles in titles_by_kind.items():
        if len(titles) > 1:
            kind = "episodic data sets" if is_episodic and len(titles_by_kind) > 1 else "data sets"
            blocks[f"Mean of {len(titles)} {kind}"] = _mean_block([blocks[title] for title in titles])
    return blocks


def _mean_block(blocks: list[Block]) -> Block:
    """Average over data sets seed by seed, for the seeds that a row has on all of them."""
    mean: Block = defaultdict(dict)
    for row, cells in blocks[0].items():
        for shots, own in cells.items():
            parts = [block.get(row, {}).get(shots, {}) for block in blocks]
            seeds = set(own).intersection(*parts)
            mean[row][shots] = {seed: fmean(part[seed] for part in parts) for seed in seeds}
    return mean


def name_rows(experiments: Sequence[Experiment], names: Mapping[str, str]) -> list[ShotsRow]:
    """Return the row of each experiment.

    A row's name shows a setting if that varies among experiments with the same data set and shots, and the row does
    not have its most common value.

    Args:
        experiments: The experiments to show.
        names: New names for rows, by the names that they would otherwise have.
    """
    counts = _count_varying_settings(experiments)
    rows = []
    seen: Counter[tuple[ShotsRow, str, str]] = Counter()
    for experiment in experiments:
        name = METHOD_NAMES.get(experiment.method, experiment.method)
        unusual = _unusual_settings(experiment, counts)
        if unusual:
            name += f" ({', '.join(unusual)})"
        networks = experiment.task.get("encoders") or [experiment.settings.get("backbone", "features")]
        row = ShotsRow(name, " + ".join(map(network_name, networks)), experiment.method)
        cell = (row, experiment.task["title"], experiment.shots)
        seen[cell] += 1
        if seen[cell] > 1:  # The same settings may have been run on different data with the same title.
            row = row._replace(name=f"{name} #{seen[cell]}")
        rows.append(row)
    return _renamed(rows, names)


def _count_varying_settings(experiments: Sequence[Experiment]) -> dict[tuple[str, str], Counter[str]]:
    """Count each setting's values, by scope and key, wherever it varies within one data set and number of shots."""
    groups: dict[tuple[str, str, bool], list[Experiment]] = defaultdict(list)
    for experiment in experiments:
        groups[experiment.task["title"], experiment.shots, experiment.is_episodic].append(experiment)
    counts: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for group in groups.values():
        for scope, key in {(_scope(e, key), key) for e in group for key in e.settings.keys() - _SHOWN}:
            values = Counter(str(e.settings.get(key)) for e in group if _scope(e, key) == scope)
            if len(values) > 1:
                counts[scope, key] += values
    return counts


def _unusual_settings(experiment: Experiment, counts: dict[tuple[str, str], Counter[str]]) -> list[str]:
    """Return a phrase for each setting in which the experiment does not have the single most common value."""
    phrases = []
    if experiment.settings.get("model.recipe") == "paper":
        phrases.append("paper's recipe")
    for key, value in experiment.settings.items():
        text = str(value)
        values = counts[_scope(experiment, key), key]
        if any(count >= values[text] for other, count in values.items() if other != text):
            words = key.rpartition(".")[2].replace("_", " ")
            phrases.append(f"{words} {text[:24]}")
    return phrases


def _renamed(rows: list[ShotsRow], names: Mapping[str, str]) -> list[ShotsRow]:
    known = {row.name for row in rows}
    for name in names:
        if name not in known:
            raise FewShotError(f"No row is called {name}.{suggestion(name, known)}")
    renamed = [row._replace(name=names.get(row.name, row.name)) for row in rows]
    if len(set(renamed)) < len(set(rows)):
        raise FewShotError("--rename would give two rows the same name. Choose a different name for each.")
    return renamed


def _scope(experiment: Experiment, key: str) -> str:
    """Return the group of experiments within which a setting is compared.

    A `model.*` key is compared within one method. Any other is compared within episodic or non-episodic methods.
    """
    return experiment.method if key.startswith("model.") else str(experiment.is_episodic)


def _choose(rows: Sequence[ShotsRow], name: str) -> ShotsRow:
    """Return the one row that has this full name, or else this printed name or method."""
    found = [row for row in rows if name == str(row)]
    if not found:
        found = [row for row in rows if name in (row.name, row.method)]
    if len(found) != 1:
        problem = "Several rows are" if found else "No row is"
        choices = listing([f'"{row}"' for row in found or rows], 12)
        raise FewShotError(f"{problem} called {name}. Give one of {choices}.")
    return found[0]
