"""Finding runs, and grouping those that differ by their seed alone."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, NamedTuple

import yaml

from fewshot_gp._util.files import read_json, read_text, read_versioned, value_digest
from fewshot_gp.errors import FewShotError
from fewshot_gp.experiments.task_log import log_file, read_failure
from fewshot_gp.runs.contents import NEXT, newest
from fewshot_gp.runs.folder import CURVES, FORMAT_VERSION, METRICS, RECORD

# These settings have columns or tables of their own, so an experiment's label leaves them out.
_SHOWN = {"seed", "method", "data.dataset", "data.shots", "data.ood_paths"}

MAIN_METRICS = ("accuracy", "auroc", "mean_average_precision")
"""A tested run has one of these: for one label an image, for finding defects, or for several labels an image."""

LeftOut = list[tuple[Path, str]]
"""Folders that count in no table, each with the reason."""


class Run(NamedTuple):
    """A finished run's folder, with the content of its `run.json`, `metrics.json` and `curves.json`."""

    folder: Path
    record: dict[str, Any]
    metrics: dict[str, float]
    curves: dict[str, Any]


@dataclass
class Experiment:
    """Runs that differ by their seed alone.

    Attributes:
        method: The method's name in a config.
        settings: The flat config keys that decide the results, without the seed.
        task: What the runs were tested on, such as the data set's title and the number of shots.
        runs: The runs, by seed.
        variant: The settings in which it differs from other experiments on the same data, as text.
    """

    method: str
    settings: dict[str, Any]
    task: dict[str, Any]
    runs: dict[int, Run]
    variant: str = ""

    @property
    def label(self) -> str:
        """The method's name, followed by the settings that tell this experiment from others."""
        return f"{self.method} ({self.variant})" if self.variant else self.method

    @property
    def shots(self) -> str:
        """The number of shots as text: `all` for every training image, and empty if a saved model was only tested."""
        if self.task["shots"] is None and "from_model" not in self.settings:
            return "all"
        return str(self.task["shots"] or "")

    @property
    def is_episodic(self) -> bool:
        """Whether the method is tested on episodes."""
        return "backbone" in self.settings

    @property
    def first_run(self) -> Run:
        """One of the runs, for what they all have in common."""
        return next(iter(self.runs.values()))

    def summary(self, metric: str) -> tuple[float, float | None] | None:
        """Return a metric's mean and standard deviation over the seeds, or None unless every seed has it."""
        if not all(metric in run.metrics for run in self.runs.values()):
            return None
        return mean_and_spread([run.metrics[metric] for run in self.runs.values()])


def mean_and_spread(values: Collection[float]) -> tuple[float, float | None]:
    """Return the values' mean and their sample standard deviation, which is None for a single value."""
    spread = stdev(values) if len(values) > 1 else None
    return fmean(values), spread


def gather(paths: Sequence[Path], if_absent: str = "There is no such folder.") -> tuple[list[Experiment], LeftOut]:
    """Find the finished runs in some folders, and group them into experiments.

    Args:
        paths: Run folders, or folders that hold them at any depth.
        if_absent: The reason to give for a path that does not exist, unless a grid's log gives one.

    Returns:
        The experiments, in the order of a table's rows, and each folder that was left out, with the reason.
    """
    experiments: dict[str, Experiment] = {}
    folders, left_out = _find(paths, if_absent)
    for folder in folders:
        try:
            run = _read(folder)
        except (FewShotError, OSError) as error:
            left_out.append((folder, str(error)))
            continue
        settings = dict(run.record["identity"])
        task = dict(run.record["task"])
        episodes_per_step = task.pop("episodes_per_step", 1)
        if episodes_per_step > 1:  # The number of devices may have decided it, and then no setting shows it.
            settings["data.episodes_per_step"] = episodes_per_step
        seed = settings.pop("seed")
        # The same settings may have been run on different data, so the key includes the task.
        key = value_digest([settings, task, run.record["departures"]])
        experiment = experiments.setdefault(key, Experiment(settings["method"], settings, task, {}))
        first = experiment.runs.setdefault(seed, run)
        if first is not run:
            left_out.append((folder, f"It repeats {first.folder}, with the same settings and seed."))
    ordered = sorted(experiments.values(), key=lambda e: (e.task["title"], len(e.shots), e.shots, e.method))
    _name_variants(ordered)
    return ordered, left_out


def _find(paths: Sequence[Path], if_absent: str) -> tuple[list[Path], LeftOut]:
    """Return each run folder once, and the paths and grid tasks that have none."""
    folders: dict[Path, Path] = {}
    left_out: dict[Path, str] = {}
    for path in paths:
        found = sorted(file.parent for file in path.rglob(RECORD)) if path.is_dir() else []
        found = [newest(folder) for folder in found if folder.name != NEXT and folder.suffix != ".partial"]
        folders |= {folder.resolve(): folder for folder in found}
        failed = _failed_without_a_run(path)
        left_out |= failed
        if not found and not failed:
            left_out[path] = "It holds no run." if path.is_dir() else _why_absent(path, if_absent)
    return list(folders.values()), list(left_out.items())


def _failed_without_a_run(path: Path) -> dict[Path, str]:
    """Return the reason of each grid task, at or under `path`, that failed before it wrote to its folder."""
    logs = sorted(path.rglob("seed*.log")) if path.is_dir() else []
    reasons = {}
    for folder in (path, *(log.with_suffix("") for log in logs)):
        failure = None if (folder / RECORD).exists() else read_failure(folder)
        if failure is not None:
            reasons[folder] = f"It failed: {failure}"
    return reasons


def _why_absent(folder: Path, otherwise: str) -> str:
    return "It has not finished." if log_file(folder).is_file() else otherwise


def _why_unfinished(folder: Path, record: dict[str, Any]) -> str:
    """Return why a run has no results. Prefer the error in a grid's log, unless `run.json` is newer."""
    failure = read_failure(folder)
    if failure is None or log_file(folder).stat().st_mtime < (folder / RECORD).stat().st_mtime:
        failure = record.get("error")
    return "It has not finished." if failure is None else f"It failed: {failure}"


def _read(folder: Path) -> Run:
    """Read a finished run, or raise the reason to leave it out."""
    record = read_versioned(folder / RECORD, FORMAT_VERSION)
    if not (folder / METRICS).exists():
        raise FewShotError(_why_unfinished(folder, record))
    metrics = read_json(folder / METRICS)
    is_tested = isinstance(metrics, dict) and not metrics.keys().isdisjoint(MAIN_METRICS)
    if isinstance(metrics, dict) and not is_tested and "fit_seconds" in metrics:
        raise FewShotError("It had nothing to be tested on.")
    whole = is_tested and {"identity", "task", "departures"} <= record.keys()
    if not whole or not all(isinstance(value, int | float) for value in metrics.values()):
        raise FewShotError(f"Its {METRICS} or {RECORD} is damaged.")
    return Run(folder, record, metrics, read_versioned(folder / CURVES, FORMAT_VERSION))


def _name_variants(experiments: list[Experiment]) -> None:
    """Set each experiment's `variant` to the settings in which it differs from others on the same data."""
    for own in experiments:
        same_data = [
            e for e in experiments if e.task["title"] == own.task["title"] and e.task.keys() == own.task.keys()
        ]
        same_method = [e for e in same_data if e.method == own.method]
        parts = []
        for key, value in own.settings.items():
            # Settings outside `model.*`, such as the backbone, are compared across methods too. Otherwise rows that
            # differ in them would look like a fair comparison.
            peers = same_method if key.startswith("model.") else same_data
            if key not in _SHOWN and any(peer.settings.get(key) != value for peer in peers):
                shown = _name_of_the_model(own, peers) if key == "from_model" and value else value
                parts.append(f"{key.removeprefix('model.')}={shown}")
        own.variant = ", ".join(parts)


def _name_of_the_model(own: Experiment, peers: list[Experiment]) -> str:
    """Return the name of the folder of the saved model that `own` tested, with its digest if that tells it apart."""

    def folder(experiment: Experiment) -> Path:
        config = experiment.first_run.folder / "config.yaml"
        return Path(yaml.safe_load(read_text(config))["from_model"] if config.is_file() else "model")

    def name(experiment: Experiment) -> str:
        path = folder(experiment)
        return path.parent.name if path.name == "model" and path.parent.name else path.name

    digest = own.settings["from_model"]
    others = [name(peer) for peer in peers if peer.settings.get("from_model") not in (None, digest)]
    return f"{name(own)} {digest[:8]}" if name(own) in others else name(own)
