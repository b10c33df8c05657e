"""Measures what each part of the default recipe is worth, by fitting the same tasks without it.

    python benchmarks/ablation.py FILE.npz... [--draws 6]

Each feature file gives tasks of all its classes at 1 and at 4 shots, and tasks whose classes have from 1 to 6 images.
A cell is what the part adds to the accuracy, in points, and what it takes off the cross-entropy. Every file counts
alike. The priors are not learnt again without the part, so give files that they were not learnt on too.
"""

import argparse
import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from tasks import Pool, draw

from fewshot_gp.models.ensemble import choosing, model, tuner, whitening
from fewshot_gp.models.ensemble.selection import Selection
from fewshot_gp.records import Examples

SHOTS = {"1 shot": [1], "4 shots": [4], "Uneven classes": [1, 6, 2, 6]}
MOST_CLASSES = 60
Removal = Callable[[], AbstractContextManager[Any]]


def without_weight(name: str) -> Removal:
    """Return the removal that sets one weight of the prior mean to 0."""
    decode = tuner.decode

    def without(*arguments: Any) -> Any:
        hyper, link = decode(*arguments)
        if name in hyper._fields:
            return hyper._replace(**{name: 0 * getattr(hyper, name)}), link
        return hyper._replace(shaping=hyper.shaping._replace(**{name: torch.zeros(())})), link

    return lambda: patch.object(tuner, "decode", without)


def replacing(owner: Any, name: str, value: Any) -> Removal:
    """Return the removal that replaces a constant or a function."""
    return lambda: patch.object(owner, name, value)


PARTS: dict[str, Removal] = {
    "all views": replacing(choosing, "choose_selection", lambda train, _: Selection.of_all_encoders(train)),
    "whitening by the views' scatter": replacing(whitening, "_VIEW_SCATTER", 0.0),
    "the turned views": replacing(choosing, "_FEWEST_IMAGES_FOR_TURNED_VIEWS", float("inf")),
    "scaling each feature": replacing(whitening, "_VARIANCE_FLOOR", 1e3),
    "whitening by the rows themselves at one shot": replacing(whitening, "_ONE_SHOT_RIDGE", 1e4),
    "the encoders' starting weights": replacing(
        tuner, "structure_weights", lambda features, _: torch.ones(len(features.encoded)).softmax(0)
    ),
    "the class means, `η`": without_weight("prototype_scale"),
    "hubness, `h`": replacing(model, "_HUB_PENALTY", 0.0),
    "the term for small classes, `ζ`": without_weight("rarity_scale"),
    "the zero-shot scores, `γ`": without_weight("prior_scale"),
    "the zero-shot probabilities, `λ_q`": without_weight("probabilities"),
    "the patterns of scores, `λ_u`": without_weight("profiles"),
    "the bonus for missed classes, `λ_d`": without_weight("doubt"),
    "relying on their images, `λ_r`": without_weight("reliance"),
    "scoring held-out rows as if left out of tuning": replacing(tuner, "_FEW_ROWS", 0),
    "tuning": replacing(tuner.EnsembleTuner, "take_steps", lambda self: None),
}


def tasks(pool: Pool, sizes: list[int], draws: int) -> list[tuple[Examples, Examples]]:
    """Draw tasks whose classes take the given numbers of images in turn. Larger tasks vary less, and get fewer."""
    ways = min(MOST_CLASSES, int((pool.rows.counts() >= max(sizes) + 4).sum()))
    counts = (sizes * ways)[:ways]
    random = np.random.default_rng(sizes)
    count = max(1, min(2 * draws, round(draws * 20 / sum(counts))))
    return [draw(pool.rows, None, counts, random, 600) for _ in range(count)]


def measure(pool: Pool, train: Examples, test: Examples) -> tuple[float, float]:
    """Return a task's accuracy in percent, and its mean log probability of the true class."""
    middle = pool.middle_layers_of(train)
    fitted = tuner.EnsembleTuner(train, middle_layers=middle, selection=choosing.choose_selection(train, middle)).fit()
    probabilities = fitted.probabilities(test.features)
    own = probabilities.gather(1, test.labels[:, None]).clamp_min(1e-6)
    return 100 * float((probabilities.argmax(1) == test.labels).double().mean()), float(own.log().mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--draws", type=int, default=6)
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    pools = [Pool.read(file) for file in args.files]
    columns = [[(pool, tasks(pool, sizes, args.draws)) for pool in pools] for sizes in SHOTS.values()]

    def figures(removal: Removal) -> np.ndarray:
        with removal():
            by_file = [[np.mean([measure(pool, *x) for x in own], 0) for pool, own in column] for column in columns]
        return np.mean(by_file, 1)

    whole = figures(nullcontext)
    print("| Part |", " | ".join(SHOTS), "|\n" + "|---" * (1 + len(SHOTS)) + "|")
    for name, removal in PARTS.items():
        cells = (f"{accuracy:+.1f}, {entropy:+.3f}" for accuracy, entropy in whole - figures(removal))
        print(f"| {name} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
