"""The targets for `predict --shard` through a tiny encoder, and for the neighbours of a large pile.

    python benchmarks/shards.py [--parts length processes neighbours]

Each process has one thread. The times for an image and for two processes leave out the start, until the first part.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from common import Targets, seconds, synthetic  # isort: skip

import psutil
from tiny_model import make_tiny_model

from fewshot_gp import Pile
from fewshot_gp.models.pile import space
from fewshot_gp.parts.folder import PartsFolder


class Watched(NamedTuple):
    """A run's seconds until its first new part and in all, its rows a second between those, and its peak memory."""

    start: float
    whole: float
    rate: float
    memory: int


def rows_in(out: Path) -> int:
    return sum(len(rows) for rows, _ in PartsFolder(out).parts()) if out.is_dir() else 0


def watch(model: Path, files: list[Path], count: int, out: Path, *more: str, kill_at: float = 2) -> Watched:
    """Predict a list of `count` of the `files`, and kill the command once the share `kill_at` is done."""
    listed = out.with_suffix(".txt")
    listed.write_text("".join(f"{files[number % len(files)]}\n" for number in range(count)))
    command = [sys.executable, "-m", "fewshot_gp", "predict", model, listed, "--shard", "1/1", "--out", out, *more]
    began = time.perf_counter()
    seen = {rows_in(out): began}
    memory = 0
    with psutil.Popen(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            memory = max(memory, process.memory_info().rss)
            time.sleep(0.1)
            seen.setdefault(rows_in(out), time.perf_counter())
            if max(seen) >= kill_at * count:
                process.kill()
    _, (first_rows, first_time), *_, (last_rows, last_time) = seen.items()
    return Watched(first_time - began, last_time - began, (last_rows - first_rows) / (last_time - first_time), memory)


def neighbours(targets: Targets) -> None:
    times = {}
    for rows in (25_000, 100_000):
        examples = synthetic(rows, 20, [384])
        pile = Pile(examples.features.encoded[0], classes=range(20))
        times[rows] = seconds(pile.suggest)
        print(f"The first batch of {rows:,} rows takes {times[rows]:.1f} s.")
    targets.check(
        "time for a row at 100,000 rows, over that at 25,000", times[100_000] / times[25_000] / 4, at_most=1.25
    )
    examples = synthetic(30_000, 20, [384])
    accuracies = []
    for most_exact in (0, 30_000):
        space._MOST_EXACT = most_exact  # noqa: SLF001
        pile = Pile(examples.features.encoded[0], classes=range(20))
        pile.label(range(100), examples.labels[:100])
        accuracies.append(100 * (pile.predict() == examples.labels.numpy()).mean())
    print(f"The accuracy is {accuracies[0]:.2f}, and {accuracies[1]:.2f} with exact neighbours.")
    targets.check("points of accuracy beside exact neighbours", accuracies[0] - accuracies[1], at_least=-0.2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", nargs="+", default=["length", "processes", "neighbours"])
    args = parser.parse_args()
    targets = Targets()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model, files = make_tiny_model(folder, 1000)
        if {"length", "processes"} & set(args.parts):
            short = watch(model, files, 20_000, folder / "short")
            print(f"20,000 images: {short}")
        if "length" in args.parts:
            long = watch(model, files, 200_000, folder / "long", kill_at=0.9)
            resumed = watch(model, files, 200_000, folder / "long")
            print(f"200,000 images, killed at nine tenths: {long}\nResumed: {resumed}")
            targets.check("time for an image, over that of 20,000", short.rate / long.rate, at_most=1.1)
            targets.check("peak memory, over that of 20,000", long.memory / short.memory, at_most=1.1)
            targets.check("time to be back at work, over the time it had run", resumed.start / long.whole, at_most=0.05)
        if "processes" in args.parts:
            both = watch(model, files, 40_000, folder / "both", "--devices", "2", "--device", "cpu")
            targets.check("images a second of two processes, over one", both.rate / short.rate, at_least=1.8)
    if "neighbours" in args.parts:
        neighbours(targets)
    targets.finish()


if __name__ == "__main__":
    main()
