"""A run from start to finish: fit, save the calibrated model, test what was saved, and report."""

import logging
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import torch
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.strategies import SingleDeviceStrategy
from pytorch_lightning.utilities.exceptions import MisconfigurationException

from fewshot_gp._util import ranks
from fewshot_gp._util.allocator import reuse_freed_memory
from fewshot_gp.errors import DEPARTURE, FewShotError
from fewshot_gp.evaluation.intervals import intervals
from fewshot_gp.methods import AnomalyMethod, EpisodicMethod, GPMultiLabel
from fewshot_gp.methods.base import require_supported
from fewshot_gp.methods.image_files import ImageFileMethod
from fewshot_gp.runs import contents
from fewshot_gp.runs.callbacks import Stopwatch, WholeRunProgress
from fewshot_gp.runs.checkpoints import Checkpoints, newest_whole
from fewshot_gp.runs.config import RunConfig, refused_by_lightning
from fewshot_gp.runs.console import Warnings, collect_warnings
from fewshot_gp.runs.inspection_report import threshold_figures, write_inspection_page
from fewshot_gp.runs.multi_label_report import held_out_figures, write_multi_label_page
from fewshot_gp.runs.page import Findings, draw, write_page
from fewshot_gp.runs.processes import processes, unless_started_by_srun
from fewshot_gp.runs.review import write_review
from fewshot_gp.runs.stopping import on_signals
from fewshot_gp.runs.summary import summary
from fewshot_gp.runs.tracking import Tracker
from fewshot_gp.runs.verdict import verdict
from fewshot_gp.saved import SavedModel, read_description

log = logging.getLogger(__name__)


def carry_out(config: RunConfig) -> str | None:
    """Do what the command of `config` asks for, and return the words to end with, if any."""
    if config.config.download_only:
        return fetch(config)
    return prepare(config) if config.command == "prepare" else run(config)


def run(config: RunConfig) -> str | None:
    """Carry out the run of `config`, unless it has finished before. Only rank 0 returns the summary."""
    folder = config.folder
    if folder.is_done():
        title = "This run has already finished. Add --overwrite true to redo it."
        words = verdict(
            folder.metrics(), read_description(contents.newest(folder.path) / contents.MODEL), str(folder.path)
        )
        return summary(title, words, folder.metrics(), folder.warnings(), folder.path)
    unfinished = _Run(config)
    with processes(unfinished.trainer, [config.command, *config.args]), collect_warnings() as warnings:
        return unfinished.carry_out(warnings)


def prepare(config: RunConfig) -> str:
    """Fetch and cache all that the run of `config` needs, and return a sentence that says so.

    The run itself may be on another machine, so neither memory nor devices are checked.
    """
    on_gpu = torch.cuda.is_available() and config.config.trainer.accelerator != "cpu"
    _load(config, torch.device("cuda" if on_gpu else "cpu"))
    if config.given is None:
        config.model.prepare_fit(None)
    return f"Ready: {config.datamodule.describe()}. The cache is {config.datamodule.options.cache_dir}."


def fetch(config: RunConfig) -> str:
    """Download the data and weights of the run of `config` without encoding anything, and return a sentence."""
    use_given_model(config, torch.device("cpu"))
    config.datamodule.fetch(config.model.needs(config.datamodule, fits=config.given is None))
    if config.given is None:
        config.model.fetch()
    return "The data and the weights are at hand."


def use_given_model(config: RunConfig, device: torch.device) -> None:
    """Give the module of `config` the model that `--from_model` names, if any, on `device`."""
    if config.given is not None:
        config.model.use_model(SavedModel.load(config.given.folder, device), device)


def _load(config: RunConfig, device: torch.device, trainer: Trainer | None = None) -> None:
    """Load the data, and any model that `--from_model` names."""
    use_given_model(config, device)
    config.model.load_data(config.datamodule, device, config.given is None, trainer)


class _Run:
    """A run that has not finished. Every process goes through `carry_out`, and only the first writes files."""

    def __init__(self, config: RunConfig) -> None:
        self.config = config
        self.folder = config.folder
        self.model = config.model
        self.data = config.datamodule
        self.stopwatch = Stopwatch()
        self.checkpoints = Checkpoints(self.folder.checkpoints, config.config.checkpoint_steps)
        self.callbacks: list[Callback] = [self.stopwatch, self.checkpoints]
        if config.config.trainer.enable_progress_bar is not False:
            self.callbacks.append(WholeRunProgress())
        with unless_started_by_srun():
            self.trainer = config.build_trainer(self.callbacks)
        _check(self.trainer)

    def carry_out(self, warnings: Warnings) -> str | None:
        """Load the data, fit, save and test the model, and return the summary, or None on ranks other than 0."""
        fitter = self._fitter()
        tracker = Tracker(self.trainer, self.folder.logs)
        model = None
        with ExitStack() as stack:
            # The folder is untouched until the method has accepted the data, so bad input destroys nothing.
            with ranks.together():
                _load(self.config, self.trainer.strategy.root_device, self.trainer)
                self.stopwatch.start()
                if self.config.given is None:
                    self.model.prepare_fit(fitter)
                else:
                    model = self.model.saved_model()
            with ranks.together():
                resume = None
                if ranks.is_first():
                    stack.enter_context(self.folder.claim())
                    stack.enter_context(tracker.tracking(self.config.settings))
                    resume = newest_whole(self.folder.checkpoints)
                resume = ranks.exchange(resume)[0]
            if model is None and fitter is self.trainer:
                model = self._fit(fitter, resume)
            with ranks.together():
                if ranks.is_first():
                    model = model or self._fit(fitter or self.trainer, resume)
                    contents.keep_edited_model(self.folder.work)
                    replace(model, policy=self.config.policy).save(self.folder.model, True)
                    contents.record_model(self.folder.work)
            del model
            times = {"fit_seconds": self.stopwatch.seconds, "test_seconds": self._test()}
            with ranks.together():
                finish = self._finish_briefly if isinstance(self.model, ImageFileMethod) else self._finish
                closing = finish(times, tracker, warnings) if ranks.is_first() else None
        return closing

    def _fitter(self) -> Trainer | None:
        """Return the trainer that fits in this process, or None if another process fits alone."""
        if self.model.shares_fit or isinstance(self.trainer.strategy, SingleDeviceStrategy):
            return self.trainer
        with unless_started_by_srun():
            return self.config.build_trainer(self.callbacks, self.trainer) if ranks.is_first() else None

    def _fit(self, trainer: Trainer, resume: Path | None) -> SavedModel:
        """Train, or carry on training, and return the calibrated model."""
        if resume:
            log.info(f"Resuming from {resume}")
        trains_a_network = isinstance(self.model, EpisodicMethod) and self.model.encoder is None
        if trains_a_network and trainer.strategy.root_device.type == "cpu":
            reuse_freed_memory()
        with on_signals(self.checkpoints.request_stop):
            try:
                trainer.fit(self.model, datamodule=self.data, ckpt_path=resume, weights_only=True)
            except MisconfigurationException as error:
                raise refused_by_lightning(error) from error
            self.checkpoints.finish(trainer)
        if isinstance(self.model, EpisodicMethod):
            if self.model.best is None:
                log.warning("The trainer.* settings left no validated checkpoint, so the last weights are tested.")
            else:
                log.info(f"Validation chose the checkpoint of step {self.model.best.step:,}.")
        return self.model.saved_model()

    def _test(self) -> float:
        """Test the model as it was saved, and return the seconds that this took."""
        trainer = self.trainer
        device = trainer.strategy.root_device
        start = time.perf_counter()
        with ranks.together():
            self.model.use_model(SavedModel.load(self.folder.model, device), device)
        if not self.data.has_test:
            return time.perf_counter() - start
        if trainer.limit_test_batches != 1.0 or isinstance(trainer.limit_test_batches, int):
            log.warning(
                "The trainer.* settings limit the test, so its figures may not cover the whole test set.",
                extra=DEPARTURE,
            )
        trainer.test(self.model, datamodule=self.data, verbose=False)
        return time.perf_counter() - start

    def _finish(self, times: dict[str, float], tracker: Tracker, warnings: Warnings) -> str:
        """Write the metrics and the report, send them to W&B, and return the summary to print."""
        folder = self.folder
        data = self.data
        metrics = self.model.results.figures | data.test_notes() | times
        curves = dict(self.model.results.curves)
        independent = self._add_intervals(metrics, curves)
        title = f"{self.model.name} on {data.describe()}"
        review = data.findings(curves.get("suspects", []))
        if review is not None:
            write_review(folder.review, review)
        figures = {}
        if self.config.config.report:
            kernels = self.model.kernel_matrices()
            if data.own is not None and data.has_test:
                curves["learning"] = self.model.learning_curve()
            policy = self.config.policy
            words = verdict(metrics, read_description(folder.model), "RUN_FOLDER", len(curves.get("suspects", [])))
            findings = Findings(title, words, metrics, curves, kernels, policy, warnings.messages, review, independent)
            figures = draw(findings, data, folder.logs)
            write_page(folder.page, findings, figures, data)
        return self._close(title, metrics, curves, figures, tracker, warnings)

    def _finish_briefly(self, times: dict[str, float], tracker: Tracker, warnings: Warnings) -> str:
        """Do the same as `_finish` for a detector of defects, or for a model of several labels an image."""
        method = cast(AnomalyMethod | GPMultiLabel, self.model)
        metrics = method.results.figures | times
        title = f"{method.name} on {self.data.describe()}"
        figures = {}
        if isinstance(method, GPMultiLabel):
            metrics |= held_out_figures(method.tagger())
            if self.config.config.report:
                write_multi_label_page(self.folder.page, title, metrics, method, warnings.messages)
        else:
            metrics |= threshold_figures(method.inspector())
            if self.config.config.report:
                figures = write_inspection_page(self.folder.page, title, metrics, method, warnings.messages)
        return self._close(title, metrics, dict(method.results.curves), figures, tracker, warnings)

    def _close(
        self,
        title: str,
        metrics: dict[str, float],
        curves: dict[str, Any],
        figures: dict[str, bytes],
        tracker: Tracker,
        warnings: Warnings,
    ) -> str:
        """Send the results to W&B, mark the run as finished, and return its summary."""
        folder = self.folder
        description = read_description(folder.model)
        published = dict(metrics)
        if isinstance(self.model, EpisodicMethod) and self.model.best is not None:
            # A sweep can maximise this instead of the test accuracy.
            published["val/accuracy_best"] = self.model.best.score
        tracker.publish(published, figures, self.trainer.global_step)
        folder.finish(
            metrics, curves, warnings=warnings.messages, departures=warnings.departures, task=self.data.task()
        )
        doubted = len(curves.get("suspects", []))
        # Each warning was printed when it arose, which in a long run is far above.
        notes = [f"See the warnings above, which {contents.RECORD} also keeps."] if warnings.messages else []
        words = verdict(metrics, description, str(folder.path), doubted)
        return summary(title, words, metrics, notes, folder.path)

    def _add_intervals(self, metrics: dict[str, float], curves: dict[str, Any]) -> float:
        """Add confidence intervals to `metrics`, and return the fraction of test images that count as independent.

        A group of related images, such as near-duplicates, counts as one independent image.
        """
        counts = self.data.independent_images()
        independent = 1.0
        if "train" in counts:
            metrics["independent_images"] = counts["train"][0]
        if "test" in counts:
            independent = counts["test"][0] / counts["test"][1]
        metrics |= intervals(metrics, curves, independent)
        if "cross_validation_folds" in metrics or "accuracy" not in metrics:  # The folds' models are not the saved one.
            held_out = self.model.saved_model().predictor.held_out
            metrics["accuracy_low"], metrics["accuracy_high"] = held_out.accuracy_interval()
        return independent


def _check(trainer: Trainer) -> None:
    """Refuse unsupported trainer settings, and a folder from which Lightning would load a foreign checkpoint."""
    require_supported(trainer)
    if trainer.limit_test_batches == 0:
        raise FewShotError("trainer.limit_test_batches is 0, but a run ends with its test. Remove the key.")
    foreign = sorted(Path(trainer.default_root_dir).glob("hpc_ckpt_*"))
    if foreign:
        raise FewShotError(
            f"Under SLURM, Lightning would load {foreign[0]}, which is another program's. "
            "Move it, or choose another --output_dir or --trainer.default_root_dir."
        )
