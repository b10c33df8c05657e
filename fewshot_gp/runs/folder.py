"""The run folder: what it holds, whose it is, and when it may be written."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from fewshot_gp._util.files import (
    read_json,
    read_versioned,
    remove,
    remove_leftovers,
    value_digest,
    write_json,
    write_text,
)
from fewshot_gp._util.version import __version__
from fewshot_gp.errors import FewShotError, brief, explain, listing

FORMAT_VERSION = 1
RECORD, METRICS, CURVES = "run.json", "metrics.json", "curves.json"

# Keys that say where and how a run executes, but not what it computes.
_INCIDENTAL = {
    "output_dir",
    "overwrite",
    "report",
    "download_only",
    "checkpoint_steps",
    "plugins",
    *(f"data.{key}" for key in ("root", "cache_dir", "download", "num_workers", "batch_size", "skip_unreadable")),
    *(f"trainer.{key}" for key in ("accelerator", "devices", "num_nodes", "strategy", "default_root_dir")),
    *(f"trainer.{key}" for key in ("logger", "log_every_n_steps", "profiler")),
    *(f"trainer.{key}" for key in ("enable_progress_bar", "enable_model_summary")),
}

# By method: the keys that had other defaults in an earlier release, and those.
_FORMER_DEFAULTS: dict[str, dict[str, Any]] = {
    "tip_adapter": {
        "model.alphas": [1.0, 0.1, 0.3, 0.6, 2.0, 3.0, 5.0, 10.0, 20.0, 50.0, 150.0, 500.0],
        "model.betas": [5.5, 0.5, 1.0, 2.0, 3.5, 8.0, 12.0, 20.0],
    },
    "tip_adapter_f": {"model.epochs": 20},
    "ens_cafo": {"model.epochs": 20},
}


def identity(settings: dict[str, Any]) -> dict[str, Any]:
    """The flat settings that decide a run's results. Null ones are left out, so a new key that is null changes none."""
    ignored = _INCIDENTAL | ({"data.path", "data.test_path"} if "data.content" in settings else set())
    return {key: value for key, value in settings.items() if key not in ignored and value is not None}


def experiment_name(label: str, settings: dict[str, Any]) -> str:
    """`<label>-<digest of the settings>`, which all seeds share."""
    digest = value_digest({key: value for key, value in identity(settings).items() if key != "seed"})
    return f"{label}-{digest[:8]}"


class RunFolder:
    """One run's files. `metrics.json` is written last, and marks the run as finished.

    Args:
        path: The folder.
        config: The whole resolved config.
        settings: Its flat keys, from which the run's identity is taken.
    """

    def __init__(self, path: str | Path, config: dict[str, Any], settings: dict[str, Any]) -> None:
        self.path = Path(path).expanduser()
        self.config, self.identity, self.overwrite = config, identity(settings), config["overwrite"]
        self.metrics_file, self.model = self.path / METRICS, self.path / "model"
        self.logs, self.page, self._curves = self.path / "logs", self.path / "report.html", self.path / CURVES
        self.checkpoints, self.review = self.path / "checkpoints", self.path / "review.csv"
        self._config_file, self._record = self.path / "config.yaml", self.path / RECORD
        # The mark of a finished run comes first, so that a folder which is half cleared never looks finished.
        self._contents = [self.metrics_file, self.model, self.checkpoints, self.logs, self._config_file]
        self._contents += [self.page, self._curves, self.review]

    def is_done(self) -> bool:
        """Whether this very run has finished here, and is to be left alone. Refuses a folder that is another's."""
        if self.path.exists() and not self.path.is_dir():
            raise FewShotError(f"{self.path} is a file. Give a folder as --output_dir.")
        if not self._record.exists():
            if taken := [path.name for path in self._contents if path.exists()]:
                raise FewShotError(
                    f"{self.path} is not a run folder, and its {listing(taken)} would be overwritten. "
                    "Choose another --output_dir."
                )
            return False
        stored = read_versioned(self._record, FORMAT_VERSION)["identity"]
        if self.overwrite:
            return False
        finished = self.metrics_file.exists()
        if stored != self.identity and (finished or any(self.checkpoints.glob("*.ckpt"))):
            changes = "".join(
                "\n  the images, features or labels have changed"
                if key == "data.content"
                else f"\n  {key}: {stored.get(key, 'unset')} there, {self.identity.get(key, 'unset')} now"
                for key in sorted(stored | self.identity)
                if stored.get(key, ...) != self.identity.get(key, ...)
            )
            raise FewShotError(
                f"{self.path} holds {'a finished' if finished else 'an unfinished'} run with other settings:{changes}\n"
                "Choose another --output_dir, or add --overwrite true to replace it."
            )
        return finished

    def former_defaults(self, defaults: dict[str, Any]) -> dict[str, Any]:
        """Those that the run here has, if the same command began it: this one differs only by today's `defaults`."""
        former = _FORMER_DEFAULTS.get(self.identity["method"], {})
        former = {key: value for key, value in former.items() if self.identity.get(key) == defaults.get(key)}
        return former if former and self._keeps(self.identity | former) else {}

    def is_begun(self) -> bool:
        """Whether what is here belongs to an earlier start of this very run, and is to be kept."""
        return self._keeps(self.identity)

    def _keeps(self, wanted: dict[str, Any]) -> bool:
        if self.overwrite or not self._record.is_file():
            return False
        return read_versioned(self._record, FORMAT_VERSION)["identity"] == wanted

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Keep other processes out of the folder, clear what is to be redone, and write the config."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.path / ".lock").acquire(timeout=0)
        except Timeout as error:
            raise FewShotError(
                f"Another process is running in {self.path}. Wait, or choose another --output_dir."
            ) from error
        with lock:
            if self.is_done():
                raise FewShotError(f"Another process has just finished this run in {self.path}.")
            for path in [self.model, self.page] if self.is_begun() else self._contents:
                remove(path)
            for folder in (self.path, self.checkpoints):
                remove_leftovers(folder)
            self._write_record()
            # Repeating the saved config must never overwrite unasked.
            config = self.config | {"output_dir": str(self.path), "overwrite": False}
            write_text(self._config_file, yaml.safe_dump(config, sort_keys=False, allow_unicode=True))
            try:
                yield
            except Exception as error:
                self._write_record(error=explain(error) if isinstance(error, OSError) else brief(error))
                raise

    def finish(self, metrics: dict[str, float], curves: dict[str, Any], **record: Any) -> None:
        """`record` is the `warnings`, the `departures` among them, and the `task`."""
        self._write_record(**record)
        write_json(self._curves, {"format_version": FORMAT_VERSION} | curves)
        write_json(self.metrics_file, metrics)

    def metrics(self) -> dict[str, float]:
        return read_json(self.metrics_file)

    def warnings(self) -> list[str]:
        return read_versioned(self._record, FORMAT_VERSION)["warnings"]

    def _write_record(self, **outcome: Any) -> None:
        versions = {"fewshot_gp": __version__} | {name: version(name) for name in ("torch", "pytorch-lightning")}
        record = {
            "format_version": FORMAT_VERSION,
            "versions": versions,
            "identity": self.identity,
            "warnings": [],
        }
        write_json(self._record, record | outcome)
