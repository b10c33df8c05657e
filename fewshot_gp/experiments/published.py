"""Setting our figures beside published ones, where the protocol is the same."""

import functools
from importlib.resources import files
from typing import Any, NamedTuple

import yaml

from fewshot_gp.experiments.grouping import Experiment
from fewshot_gp.experiments.tables import Value, is_share


class Pair(NamedTuple):
    """One metric here and in a paper. Both have the paper's kind of ±, or neither has any."""

    source: str
    metric: str
    ours: Value
    theirs: Value


@functools.cache
def papers() -> list[dict[str, Any]]:
    return yaml.safe_load(files(__package__).joinpath("published.yaml").read_bytes())


def compare(experiment: Experiment) -> tuple[list[Pair], list[str]]:
    """The pairs; or, if a paper has this method and task, what keeps the two apart."""
    facts = experiment.settings | experiment.task
    facts |= {"objective": facts.get("model.objective", "ml"), "tempered": facts.get("model.temperature", 0) < 1}
    for paper in papers():
        for row in paper["rows"]:
            by_shots = row["figures"].get(facts["dataset"], {})
            if _differences(facts, row["run"]) or facts["shots"] not in list(by_shots):
                continue
            figures = dict(by_shots[facts["shots"]])
            protocol = paper.get("protocol", {}) | row.get("protocol", {})
            protocol |= {key: figures.pop(key) for key in figures.keys() & facts.keys()}
            if reasons := _differences(facts, protocol) + next(iter(experiment.runs.values())).record["departures"]:
                return [], reasons
            source = f"{paper['paper']}: {row['name']}"
            pairs = (_pair(experiment, source, *figure, paper.get("spread")) for figure in figures.items())
            return [pair for pair in pairs if pair is not None], []
    return [], []


def _differences(facts: dict[str, Any], wanted: dict[str, Any]) -> list[str]:
    return [
        f"Its {key} is {facts.get(key, 'unset')}, and the paper's {'differs' if value is None else f'is {value}'}."
        for key, value in wanted.items()
        if facts.get(key) != value
    ]


def _pair(experiment: Experiment, source: str, metric: str, figure: Any, spread: str | None) -> Pair | None:
    if (ours := experiment.summary(metric)) is None:
        return None
    theirs = [x / 100 if is_share(metric) else x for x in (figure if isinstance(figure, list) else [figure])]
    own_spread = experiment.summary(spread) if spread and len(theirs) > 1 else None
    if own_spread is None:
        return Pair(source, metric, Value(metric, ours[0]), Value(metric, theirs[0]))
    return Pair(source, metric, Value(metric, ours[0], own_spread[0]), Value(metric, *theirs))
