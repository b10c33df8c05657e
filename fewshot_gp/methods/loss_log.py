"""Training losses, read from the device in bulk. `LightningModule.log` reads one a step, which stalls a GPU."""

import math
from statistics import fmean

import torch
from pytorch_lightning import Trainer
from torch import Tensor

from fewshot_gp.errors import FewShotError

_NAME = "train/loss"


def diverged(cause: str) -> FewShotError:
    return FewShotError(
        f"Training diverged: {cause}. Any checkpoints are from before that, and are kept. "
        "Try a lower --model.lr, or --trainer.precision 32."
    )


class LossLog:
    """Logs the mean loss of every `trainer.log_every_n_steps` steps, and refuses one that is not finite."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self._unread: list[tuple[int, Tensor]] = []
        self._unlogged: list[float] = []

    def add(self, loss: Tensor) -> None:
        self._unread.append((self.trainer.global_step, loss.detach()))
        if not loss.is_cuda:
            self.flush()

    def flush(self) -> None:
        if not self._unread:
            return
        steps, losses = zip(*self._unread, strict=True)
        self._unread, every = [], self.trainer.log_every_n_steps  # type: ignore[attr-defined]
        for step, loss in zip(steps, torch.stack(losses).tolist(), strict=True):
            if not math.isfinite(loss):
                raise diverged(f"the loss of step {step + 1:,} is {loss}")
            self._unlogged.append(loss)
            if every and (step + 1) % every == 0:
                mean, self._unlogged = fmean(self._unlogged), []
                self.trainer.progress_bar_metrics[_NAME] = mean
                self.trainer.callback_metrics[_NAME] = torch.tensor(mean)
                for logger in self.trainer.loggers:
                    logger.log_metrics({_NAME: mean, "epoch": self.trainer.current_epoch}, step)
