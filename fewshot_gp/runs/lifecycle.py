"""A run from start to finish: fit, take the best checkpoint, calibrate, save, and test what was saved."""

import logging
import time
from dataclasses import replace

import torch
from pytorch_lightning import Trainer
from pytorch_lightning.utilities.exceptions import MisconfigurationException

from fewshot_gp.errors import DEPARTURE, FewShotError
from fewshot_gp.evaluation.callbacks import OutlierBoard, Scoreboard
from fewshot_gp.predictors.saved import SavedModel
from fewshot_gp.runs.callbacks import Stopwatch, WholeRunProgress, checkpointing
from fewshot_gp.runs.cli import FewShotCLI, refused_by_lightning
from fewshot_gp.runs.console import collect_warnings, summary
from fewshot_gp.runs.page import Findings, draw, write_page
from fewshot_gp.runs.tracking import Tracker

log = logging.getLogger(__name__)


def run(cli: FewShotCLI) -> str:
    """Carry out the run, unless it has finished before. Returns the closing summary."""
    folder, data = cli.folder, cli.datamodule
    if folder.is_done():
        title = "This run has already finished. Add --overwrite true to redo it."
        return summary(title, folder.metrics(), folder.warnings(), folder.path)

    stopwatch = Stopwatch()
    boards = [Scoreboard(cli.policy), *(OutlierBoard(stage, cli.policy) for stage in data.outliers)]
    bar = [] if cli.config.trainer.enable_progress_bar is False else [WholeRunProgress()]
    trainer = cli.build_trainer([stopwatch, *boards, *checkpointing(folder, cli.model.monitor), *bar])
    _check(trainer)
    tracker = Tracker(trainer)
    with collect_warnings() as warnings:
        # The folder is untouched until the method has accepted the data, so bad input destroys nothing.
        given = _load(cli, trainer.strategy.root_device, trainer)
        stopwatch.start()
        if given is None:
            cli.model.connect(data, trainer)
        else:
            given = cli.model.carry_over(given, data, trainer)
        with folder.claim(), tracker.tracking(cli.settings):
            replace(given or _fit(cli, trainer), policy=cli.policy).save(folder.model)
            del given
            metrics = {"fit_seconds": stopwatch.seconds, "test_seconds": _test(cli, trainer)}
            metrics = {key: x for board in boards for key, x in board.results.items()} | metrics
            curves = {key: x for board in boards for key, x in board.curves.items()}
            title, figures = f"{cli.model.name} on {data.describe()}", {}
            if cli.config.report:
                findings = Findings(title, metrics, curves, cli.model.kernel_matrices(), cli.policy, warnings.messages)
                figures = draw(findings, data, folder.logs)
                write_page(folder.page, findings, figures, data)
            tracker.publish(metrics | _best_validation(cli, trainer), figures, trainer.global_step)
            folder.finish(metrics, curves, warnings=warnings.messages, departures=warnings.departures, task=data.task())
    return summary(title, metrics, warnings.messages, folder.path)


def prepare(cli: FewShotCLI) -> str:
    """Fetch and cache all that the run needs. It may run on another machine, so memory and devices go unchecked."""
    on_gpu = torch.cuda.is_available() and cli.config.trainer.accelerator != "cpu"
    if _load(cli, torch.device("cuda" if on_gpu else "cpu")) is None:
        cli.model.connect(cli.datamodule)
    return f"Ready: {cli.datamodule.describe()}. The cache is {cli.datamodule.cache_dir}."


def _load(cli: FewShotCLI, device: torch.device, trainer: Trainer | None = None) -> SavedModel | None:
    """Load the data, and the model that `--from_model` names, if any."""
    given = None if cli.given is None else SavedModel.load(cli.given.folder, device)
    cli.model.declare_needs(cli.datamodule, trainer, given)
    cli.datamodule.load(device)
    return given


def _check(trainer: Trainer) -> None:
    if trainer.world_size > 1:
        raise FewShotError("A run uses one process. Set --trainer.devices 1, and run seeds side by side instead.")
    if trainer.strategy.root_device.type not in ("cpu", "cuda"):
        raise FewShotError("Calibration and metrics need float64. Set --trainer.accelerator to cpu or cuda.")
    if trainer.precision in ("16-true", "bf16-true"):
        raise FewShotError(
            f"The GP needs float32, so {trainer.precision} cannot work. Use --trainer.precision bf16-mixed."
        )
    if trainer.limit_test_batches == 0:
        raise FewShotError("trainer.limit_test_batches is 0, but a run ends with its test. Remove the key.")


def _fit(cli: FewShotCLI, trainer: Trainer) -> SavedModel:
    """Train, or carry on training, and calibrate the parameters that are to be tested."""
    folder, model = cli.folder, cli.model
    resume = folder.last_checkpoint if model.resumable and folder.last_checkpoint.exists() else None
    if resume:
        log.info(f"Resuming from {resume}")
    try:
        trainer.fit(model, datamodule=cli.datamodule, ckpt_path=resume, weights_only=True)
    except MisconfigurationException as error:
        raise refused_by_lightning(error) from error
    trainer.save_checkpoint(folder.last_checkpoint)
    if model.monitor is not None and folder.best_checkpoint.exists():
        best = torch.load(folder.best_checkpoint, map_location="cpu", weights_only=True)
        model.load_state_dict(best["state_dict"])
        log.info(f"Validation chose the checkpoint of step {best['global_step']:,}.")
    elif model.monitor is not None:
        log.warning("The trainer.* settings left no validated checkpoint, so the last weights are tested.")
    return model.calibrated_model(trainer)


def _test(cli: FewShotCLI, trainer: Trainer) -> float:
    """Test the model as it was saved. Returns the seconds that this took."""
    start = time.perf_counter()
    cli.model.adopt(SavedModel.load(cli.folder.model, trainer.strategy.root_device))
    if trainer.limit_test_batches != 1.0 or isinstance(trainer.limit_test_batches, int):
        log.warning(
            "The trainer.* settings limit the test, so its figures may not cover the whole test set.", extra=DEPARTURE
        )
    trainer.test(cli.model, datamodule=cli.datamodule, verbose=False)
    return time.perf_counter() - start


def _best_validation(cli: FewShotCLI, trainer: Trainer) -> dict[str, float]:
    """What a sweep may maximise without touching the test set."""
    scores = [getattr(callback, "best_model_score", None) for callback in trainer.checkpoint_callbacks]
    return next(({f"{cli.model.monitor}_best": float(score)} for score in scores if score is not None), {})
