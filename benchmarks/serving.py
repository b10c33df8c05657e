"""The targets for the serve command: its speed and answers beside `predict`, and its memory over 5,000 requests.

    python benchmarks/serving.py MODEL IMAGES

The speed is that of the given model, with 8 clients that send one image a request. The memory is that of a tiny model.
"""

import argparse
import itertools
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from common import Targets  # isort: skip

import psutil
import requests
from tiny_model import make_tiny_model

from fewshot_gp import ImageClassifier
from fewshot_gp.data.folders import images_under

CLIENTS = 8


@contextmanager
def served(model: Path) -> Iterator[tuple[str, psutil.Process]]:
    """Start the command, and yield its address and its process."""
    command = [sys.executable, "-m", "fewshot_gp", "serve", str(model), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().split()[-1], psutil.Process(process.pid)
        finally:
            process.terminate()


def ask(address: str, file: Path) -> dict:
    with requests.Session() as session:
        session.trust_env = False  # No proxy is wanted on loopback.
        response = session.post(f"{address}predict", files={"images": file.read_bytes()}, timeout=300)
    response.raise_for_status()
    return response.json()["answers"][0]


def ask_all(address: str, files: list[Path]) -> list[dict]:
    with ThreadPoolExecutor(CLIENTS) as pool:
        return list(pool.map(partial(ask, address), files))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("images", type=Path)
    parser.add_argument("--count", type=int, default=128)
    args = parser.parse_args()
    files = list(itertools.islice(images_under(args.images), args.count))
    targets = Targets()

    model = ImageClassifier.load(args.model)
    model.predict(files[:16], cache=False)
    start = time.perf_counter()
    expected = model.predict(files, cache=False)
    alone = time.perf_counter() - start
    with served(args.model) as (address, _):
        ask_all(address, files[:16])
        start = time.perf_counter()
        answers = ask_all(address, files)
        targets.check("images a second, over those of predict", alone / (time.perf_counter() - start), at_least=0.85)
    pairs = list(zip(answers, expected, strict=True))
    targets.check("share of equal labels", sum(x["label"] == y.label for x, y in pairs) / len(pairs), at_least=1)
    targets.check(
        "largest gap in confidence", max(abs(x["confidence"] - y.confidence) for x, y in pairs), at_most=0.001
    )

    with tempfile.TemporaryDirectory() as folder:
        tiny, files = make_tiny_model(Path(folder), 500)
        with served(tiny) as (address, process):
            memory = []
            for _ in range(11):
                ask_all(address, files)
                memory.append(process.memory_info().rss)
    targets.check("memory after 5,000 more requests, over that after 500", memory[-1] / memory[0], at_most=1.02)
    targets.finish()


if __name__ == "__main__":
    main()
