"""CDKT's default on the paper's whole schedule for mini-ImageNet, at 1 and 5 shots side by side. It needs a GPU.

The same command carries on from where it was stopped. Other arguments go to both runs.
"""

import argparse
import json
import shlex
from pathlib import Path

from cdkt_runs import command_line, in_parallel
from common import Targets

from fewshot_gp.runs.lifecycle import fetch, run

# By shots: the paper's epochs, its published accuracy, and our aim.
SCHEDULES = {1: (600, 47.54, 50), 5: (800, 63.79, 67)}


def measure(root: str, keys: str) -> tuple[dict[str, float], list[str]]:
    """The run's metrics, and what keeps it from the paper's protocol."""
    run(cli := command_line("mini_imagenet", root, keys))
    return cli.folder.metrics(), json.loads((cli.folder.path / "run.json").read_text())["departures"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--root", default="data", help="The folder that holds the data sets.")
    parser.add_argument("--out", type=Path, default=Path("runs/cdkt_schedule"))
    (args, keys), targets = parser.parse_known_args(), Targets()
    jobs = [
        (args.root, shlex.join([*map(str, own), *keys]))
        for shots, (epochs, *_) in SCHEDULES.items()
        for own in [("--data.shots", shots, "--trainer.max_epochs", epochs, "--output_dir", args.out / f"{shots}-shot")]
    ]
    fetch(command_line("mini_imagenet", *jobs[0]))
    for (shots, (_, published, aim)), (metrics, departures) in zip(
        SCHEDULES.items(), in_parallel(measure, jobs, len(jobs)), strict=True
    ):
        figures = f"± {100 * metrics['accuracy_batch_std']:.2f}, ECE {metrics['ece']:.3f}"
        print(
            f"{shots}-shot: {figures}, fitted in {metrics['fit_seconds']:.0f} s. Published: {published}.", *departures
        )
        targets.check(f"{shots}-shot: departures from the paper's protocol", len(departures), at_most=0)
        targets.check(f"{shots}-shot accuracy", 100 * metrics["accuracy"], at_least=aim)
    targets.finish()


if __name__ == "__main__":
    main()
