"""Writing checkpoints whole, and finding one to carry on from."""

import io
import logging
import math
import signal
import time
import zipfile
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.callbacks import Checkpoint
from pytorch_lightning.plugins.io import TorchCheckpointIO

from fewshot_gp._util import ranks
from fewshot_gp._util.files import atomic
from fewshot_gp.errors import brief
from fewshot_gp.runs.stopping import Stopped

log = logging.getLogger(__name__)

LAST, PREVIOUS, BEST = "last.ckpt", "previous.ckpt", "best.ckpt"
_LONGEST_GAP_SECONDS = 600


class WholeCheckpoints(TorchCheckpointIO):
    """Lightning's own moves a file in from the temporary folder, which is not atomic across file systems."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        path = Path(path)
        torch.save(checkpoint, content := io.BytesIO())  # Given a file, torch hides why a write failed.
        with atomic(path) as scratch:
            scratch.write_bytes(content.getbuffer())
            if path.name == LAST and path.exists():
                path.replace(path.with_name(PREVIOUS))


def newest_whole(folder: Path) -> Path | None:
    """The checkpoint to carry on from. A damaged one is renamed, so that it never displaces a good one."""
    for path in (folder / name for name in (LAST, PREVIOUS, BEST)):
        if not path.exists():
            continue
        if (damage := _damage(path)) is None:
            return path
        path.replace(path.with_suffix(".damaged"))
        rest = "The one before it is used." if any(folder.glob("*.ckpt")) else "None is left, so training starts again."
        log.warning(f"The checkpoint {path} is damaged ({damage}). {rest}")
    return None


def _damage(path: Path) -> str | None:
    """torch.load does not look at the archive's checksums."""
    content = io.BytesIO(path.read_bytes())
    try:
        with zipfile.ZipFile(content) as archive:
            if (member := archive.testzip()) is not None:
                return f"{member} fails its checksum"
        content.seek(0)
        torch.load(content, map_location="cpu", weights_only=True)
    except Exception as error:  # Damaged bytes can raise almost any type.
        return brief(error, 80)
    return None


class Checkpoints(Checkpoint):
    """Saves `last.ckpt` every `steps` steps, every 10 minutes and on a signal; and `best.ckpt` as `monitor` rises.

    It saves after a step's validation. Lightning's own saves before it, and a resumed run then skips it.

    Attributes:
        best: The `score`, `step` and `weights` of the best validation so far. Every checkpoint holds it, so any one
            of them is enough to finish the run.
    """

    def __init__(self, folder: Path, monitor: str | None, steps: int = 100) -> None:
        self.folder, self.monitor, self.steps = folder, monitor, steps
        self.best: dict[str, Any] = {}
        self._received = self._stop = 0
        self._due = False

    def request_stop(self, number: int) -> None:
        if number == self._received == signal.SIGINT:  # Ctrl+C twice.
            raise Stopped(number)
        self._received = number

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._step, self._saved_at = trainer.global_step, time.monotonic()

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if trainer.global_step == self._step:  # No checkpoint holds gradients that are still being accumulated.
            return
        self._step = trainer.global_step
        self._decide(trainer, self._step % self.steps == 0 or time.monotonic() > self._saved_at + _LONGEST_GAP_SECONDS)
        validates = trainer.should_stop or (batch_idx + 1) % (trainer.val_check_batch or math.inf) == 0
        if self._due and not (validates and trainer.enable_validation) and not trainer.is_last_batch:
            self._save(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.sanity_checking:
            return
        if self.monitor and (score := float(trainer.callback_metrics[self.monitor])) > self.best.get("score", -1):
            weights = {key: x.to("cpu", copy=True) for key, x in pl_module.state_dict().items()}
            self.best = {"score": score, "step": trainer.global_step, "weights": weights}
            trainer.save_checkpoint(self.folder / BEST)
        if self._due and not trainer.is_last_batch:
            self._save(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._due:
            self._save(trainer)

    def finish(self, trainer: Trainer) -> None:
        """After `fit`."""
        self._decide(trainer, True)
        self._save(trainer)

    def _decide(self, trainer: Trainer, due: bool) -> None:
        """Processes hear signals at different times, and must save after the same step."""
        wishes = [self._received, int(due)]
        self._stop, agreed = ranks.largest(*wishes) if trainer.world_size > 1 else wishes
        self._due |= bool(self._stop or agreed)

    def _save(self, trainer: Trainer) -> None:
        trainer.save_checkpoint(self.folder / LAST)
        for logger in trainer.loggers:
            logger.save()
        self._due, self._saved_at = False, time.monotonic()
        if self._stop:
            log.info(f"Saved step {trainer.global_step:,}.")
            raise Stopped(self._stop)

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.best = state_dict["best"]
