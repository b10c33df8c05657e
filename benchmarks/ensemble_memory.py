"""The GP ensemble's peak memory: while predicting, and while fitting at ImageNet's size.

    python benchmarks/ensemble_memory.py [--rows 16000] [--device cuda] [--paper-steps 100]

Each measurement has a process of its own. Every step of the paper's recipe has the same peak, so one is the default.
"""

import argparse
import multiprocessing
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from common import Targets, synthetic  # isort: skip

import psutil
import torch

from fewshot_gp import GPEnsembleClassifier
from fewshot_gp.models.ensemble.recipes import Recipe
from fewshot_gp.models.memory import ProblemSize

GIB = 2**30


def peak_bytes(work: Callable[[], object], device: str) -> tuple[int, int]:
    """Memory in use before `work`, and at its peak: the whole process's, or on a GPU torch's."""
    if device != "cpu":
        before = torch.cuda.memory_allocated()
        work()
        return before, torch.cuda.max_memory_allocated()
    process, done = psutil.Process(), threading.Event()
    samples = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(0.005):
            samples.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    work()
    done.set()
    return samples[0], max(samples)


def predicting(rows: int) -> float:
    """The process's peak, without the inputs and the outputs."""
    train = synthetic(1600, 100, [384, 512, 2048])
    model = GPEnsembleClassifier().fit(list(train.features.encoded), train.labels)
    test = [torch.randn(rows, x.shape[1], dtype=torch.float16) for x in train.features.encoded]
    _, peak = peak_bytes(lambda: (model.predict_proba(test), model.predict_variance(test)), "cpu")
    return (peak - sum(x.nbytes for x in test) - 8 * rows * 101) / GIB


def fitting(rows: int, device: str, options: dict[str, Any]) -> tuple[float, float, float, float]:
    """The peak, its growth and the estimate of that, in GiB; and seconds."""
    train = synthetic(rows, rows // 16, [1024, 2048, 2048])
    model, start = GPEnsembleClassifier(device=device, **options), time.perf_counter()
    before, peak = peak_bytes(
        lambda: model.fit(list(train.features.encoded), train.labels, train.features.prior), device
    )
    estimate = Recipe(**options).bytes_needed(ProblemSize.of(train, None))
    return peak / GIB, (peak - before) / GIB, estimate / GIB, time.perf_counter() - start


def alone(function: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=16_000)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--paper-steps", type=int, default=1)
    args, targets = parser.parse_args(), Targets()
    few, many = alone(predicting, 5_000), alone(predicting, 50_000)
    targets.check(f"predicting 50,000 rows ({many:.2f} GiB) over 5,000 ({few:.2f} GiB)", many / few, at_most=1.1)
    for options in ({"recipe": "default"}, {"recipe": "paper", "steps": args.paper_steps}):
        peak, growth, estimate, seconds = alone(fitting, args.rows, args.device, options)
        targets.check(f"{options}: peak GiB, in {seconds:.0f} s", peak, at_most=12)
        targets.check(f"{options}: estimate ({estimate:.1f} GiB) over growth", estimate / growth, at_least=1)
        if args.device != "cpu" and options["recipe"] == "default":
            targets.check("the default's seconds, the GPU's start included", seconds, at_most=15)
    targets.finish()


if __name__ == "__main__":
    main()
