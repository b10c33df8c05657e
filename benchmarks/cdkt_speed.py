"""CDKT's speed and memory at 84 px, on a GPU if there is one. Run it on a quiet machine."""

import argparse
import copy
import logging
import resource
import tempfile
import time
import warnings
from statistics import median
from typing import Any

from common import Targets  # isort: skip

import torch
from cdkt_runs import command_line
from pytorch_lightning import Callback, Trainer

from fewshot_gp.methods import CDKT
from fewshot_gp.runs.callbacks import WholeRunProgress
from fewshot_gp.runs.checkpoints import Checkpoints
from fewshot_gp.runs.config import RunConfig

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
# A GPU is timed over many steps, because reading the clock makes it wait.
BLOCK, BLOCKS, PLAIN_EPISODES = (100, 4, 50) if DEVICE.type == "cuda" else (1, 25, 20)


def clock() -> float:
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def peak_bytes() -> int:
    if DEVICE.type == "cuda":
        return torch.cuda.max_memory_allocated()
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


class StepTimer(Callback):
    """Times the run's steps, and between them as many bare passes, so that both meet the same machine."""

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self.network = copy.deepcopy(module.predictor.backbone[1])
        pixels = torch.randn(len(module.data.shape.labels), 3, 84, 84, device=DEVICE)
        self.layouts = [pixels, pixels.contiguous(memory_format=torch.channels_last)]
        self.gradient = torch.randn(len(pixels), module.predictor.width, device=DEVICE)
        self.steps: list[float] = []
        self.bare: list[list[float]] = [[], []]
        self.start = clock()

    def on_train_batch_end(self, trainer: Trainer, module: Any, *_: Any) -> None:
        if trainer.global_step % BLOCK:
            return
        self._lap(self.steps)
        for pixels, seconds in zip(self.layouts, self.bare, strict=True):
            for _ in range(BLOCK):
                self.network.zero_grad()
                with trainer.precision_plugin.forward_context(), module.backbone_precision():
                    features = self.network(pixels)
                features.backward(self.gradient)
            self._lap(seconds)

    def _lap(self, seconds: list[float]) -> None:
        start, self.start = self.start, clock()
        seconds.append((self.start - start) / BLOCK)


def time_training(cli: RunConfig) -> tuple[float, float]:
    """Seconds a step, and seconds a bare pass in the faster memory layout."""
    timer, checkpoints = StepTimer(), Checkpoints(cli.folder.checkpoints)
    cli.build_trainer([timer, checkpoints, WholeRunProgress()]).fit(cli.model, cli.datamodule)
    return median(timer.steps[1:]), min(median(seconds[1:]) for seconds in timer.bare)


def time_test(cli: RunConfig, episodes: int) -> float:
    cli.datamodule.episodes["test"] = episodes
    cli.model.load_data(cli.datamodule, DEVICE, fits=True)
    cli.model.prepare_fit(None)  # An untrained network takes as long as a trained one.
    cli.model.saved_model()  # Calibrating is no part of the test.
    trainer, start = cli.build_trainer([]), clock()
    trainer.test(cli.model, cli.datamodule, verbose=False)
    return clock() - start


@torch.inference_mode()
def time_plain_episode(model: CDKT) -> float:
    """Each episode's images go through the network, and it is solved alone."""
    data, predictor, seconds = model.data, model.tested.to(DEVICE).eval(), []
    for rows in data.samplers["test"].rows(range(PLAIN_EPISODES)):
        start = clock()
        pixels = data.stores.evaluation_inputs(torch.from_numpy(data.stores.arrays["test"][rows]).to(DEVICE))
        predictor.predict(data.shape.split(predictor.embed(pixels)[None])[0])
        seconds.append(clock() - start)
    return median(seconds)


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__, epilog="Other arguments go to the run.")
    options.add_argument("--root", default="data", help="The folder that holds the data sets.")
    options.add_argument("--dataset", default="cub", choices=["cub", "mini_imagenet"])
    args, keys = options.parse_known_args()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    targets = Targets()
    with tempfile.TemporaryDirectory() as folder:
        # The costliest augmentation, in every step.
        own = f"--data.augmentation strong --trainer.limit_val_batches 0 --trainer.max_steps {BLOCK * BLOCKS}"
        own += " --trainer.enable_progress_bar null"
        tested, trained = (
            command_line(args.dataset, args.root, f"{own} --output_dir {folder} {' '.join(keys)} {bar}")
            for bar in ("--trainer.enable_progress_bar false", "")
        )
        time_test(tested, 3000 if DEVICE.type == "cuda" else 1)  # Loads the data, and warms the device up.
        test, peak = time_test(tested, 3000), peak_bytes()
        time_test(tested, 15_000)
        shape = tested.datamodule.shape  # A prediction is 16 bytes a class, and 16 more.
        growth = (peak_bytes() - 12_000 * shape.ways * shape.queries * 16 * (shape.ways + 1)) / peak
        plain = 3000 * time_plain_episode(tested.model)
        step, bare = time_training(trained)

    print(f"{torch.cuda.get_device_name() if DEVICE.type == 'cuda' else f'CPU, {torch.get_num_threads()} threads'}")
    print(f"a step {1000 * step:.2f} ms, a bare pass {1000 * bare:.2f} ms, ratio {step / bare:.2f}")
    print(f"3,000 test episodes {test:.2f} s, the plain loop {plain:.1f} s; peak memory {peak / 2**20:,.0f} MiB")
    if DEVICE.type == "cuda":
        targets.check("milliseconds a step", 1000 * step, at_most=5)
    else:
        targets.check("a step over Conv4's bare forward and backward pass", step / bare, at_most=1.15)
    targets.check("the plain loop over our test", plain / test, at_least=30)
    targets.check(
        "peak memory at 15,000 episodes, less the added predictions, over that at 3,000", growth, at_most=1.05
    )
    targets.finish()


if __name__ == "__main__":
    main()
