"""Are the default recipe's probabilities, sets, intervals and error targets honest on a handful of images?

    python benchmarks/small_tasks.py coffee.npz eurosat.npz --subsets pets.npz flowers.npz [--draws 30]

A plain file gives tasks of all its classes, drawn from its training rows and scored on its test rows. One of
`--subsets` gives tasks of random classes, wholly from its test rows.
"""

import argparse
import logging
from pathlib import Path
from statistics import fmean

from common import Targets  # isort: skip

import numpy as np
from tasks import draw, read

from fewshot_gp import GPEnsembleClassifier
from fewshot_gp.records import Examples, Features

SHOTS, MOST_SHOTS, MAX_ERROR = (1, 2, 4, 8), 16, 0.1


def measure(train: Examples, test: Examples) -> dict[str, float]:
    """Of one fit. Each class counts alike, as it does in the model."""
    model = GPEnsembleClassifier().fit(list(train.features.encoded), train.labels, train.features.prior)
    new, labels = (list(test.features.encoded), test.features.prior), test.labels.numpy()
    probabilities, weights = model.predict_proba(*new), 1 / np.bincount(labels)[labels] / train.classes
    right, (low, high) = probabilities.argmax(1) == labels, model.accuracy_interval_
    sets, answered = model.predict_set(*new), weights * ~model.predict_abstain(*new, max_error=MAX_ERROR)
    coverage = weights @ sets[range(len(labels)), labels]
    return {
        "accuracy": weights @ right,
        "gap": weights @ (probabilities.max(1) - right),
        "Brier": weights @ np.square(probabilities - np.eye(train.classes)[labels]).sum(1),
        "sets cover": coverage,
        "reach 0.87": coverage >= 0.87,
        "set size": weights @ sets.sum(1),
        "abstains": weights @ model.predict_abstain(*new),
        "interval holds": low - 1e-9 <= weights @ right <= high + 1e-9,
        "width": high - low,
        "error kept": answered @ ~right <= MAX_ERROR * answered.sum(),
        "answers": answered.sum(),
    }


def check(cells: dict[tuple[str, int], dict[str, float]]) -> None:
    targets, few = Targets(), [cell for (_, shots), cell in cells.items() if shots in SHOTS]
    most = [cell for (_, shots), cell in cells.items() if shots == MOST_SHOTS]
    targets.check("the largest gap between confidence and accuracy", max(abs(x["gap"]) for x in few), at_most=0.05)
    targets.check("the least coverage", min(x["sets cover"] for x in few), at_least=0.89)
    targets.check("the least share of fits that cover 0.87", min(x["reach 0.87"] for x in few), at_least=0.8)
    targets.check("the mean Brier score", fmean(x["Brier"] for x in few), at_most=0.235)
    targets.check("intervals that hold", fmean(x["interval holds"] for x in cells.values()), at_least=0.85)
    targets.check("fits that keep the error target", fmean(x["error kept"] for x in cells.values()), at_least=0.85)
    if most:
        targets.check("the widest mean interval at 16 shots", max(x["width"] for x in most), at_most=0.16)
        targets.check("the least share answered at 16 shots", min(x["answers"] for x in most), at_least=0.5)
    targets.finish()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="*", type=Path)
    parser.add_argument("--subsets", nargs="+", type=Path, default=[])
    parser.add_argument("--ways", type=int, default=5, help="Of the subsets.")
    parser.add_argument("--draws", type=int, default=30)
    parser.add_argument("--seed", type=int, default=2)
    parser.add_argument("--no_prior", action="store_true", help="Leave out the zero-shot scores.")
    args, cells = parser.parse_args(), {}
    logging.disable(logging.WARNING)
    for file in [*args.files, *args.subsets]:
        train, test = (x._replace(features=Features(x.features.encoded)) if args.no_prior else x for x in read(file))
        pool, ways = ((train, test), train.classes) if file in args.files else ((test, None), args.ways)
        for shots in (*SHOTS, MOST_SHOTS):
            if (pool[0].counts() >= shots + 4 * (pool[1] is None)).sum() < ways:
                continue
            random = np.random.default_rng([args.seed, shots])
            fits = [measure(*draw(*pool, [shots] * ways, random)) for _ in range(args.draws)]
            cell = cells[file.stem, shots] = {key: fmean(fit[key] for fit in fits) for key in fits[0]}
            if len(cells) == 1:
                print("| data | shots |", " | ".join(cell), "|\n" + "|---" * (2 + len(cell)) + "|")
            figures = (f"{x:+.3f}" if key == "gap" else f"{x:.2f}" for key, x in cell.items())
            print(f"| {file.stem} | {shots} |", " | ".join(figures), "|", flush=True)
    check(cells)


if __name__ == "__main__":
    main()
