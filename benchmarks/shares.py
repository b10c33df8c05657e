"""The targets for class shares and their intervals, beside counting, EM and QuaPy's KDEy.

    pip install quapy
    python benchmarks/shares.py coffee.npz eurosat.npz

Half of the piles have 80% of one class, and half have Dirichlet(0.5) shares. The error is half the sum of the shares'
absolute errors, in points. KDEy gets the ensemble's own held-out probabilities. Its bandwidth is the one of a grid that
does best on these very piles, which favours it.
"""

import argparse
import logging
from collections import defaultdict
from pathlib import Path

from common import Targets  # isort: skip

import numpy as np
import torch
from quapy.data import LabelledCollection
from quapy.method.aggregative import EMQ, KDEyML
from scipy.stats import betabinom
from sklearn.linear_model import LogisticRegression
from tasks import draw, read

from fewshot_gp import GPEnsembleClassifier
from fewshot_gp.records import Examples

IMAGES = 300
PILES_A_MODEL = 6
BANDWIDTHS = (0.05, 0.1, 0.2, 0.4)
MOST_ERROR = {4: 11, 16: 4.5}


def pile(test: Examples, random: np.random.Generator, is_outbreak: bool) -> Examples:
    """Draw a pile of test rows, in a random order."""
    if is_outbreak:
        shares = np.full(test.classes, 0.2 / (test.classes - 1))
        shares[random.integers(test.classes)] = 0.8
    else:
        shares = random.dirichlet([0.5] * test.classes)
    counts = random.multinomial(IMAGES, shares)
    rows = [np.resize(random.permutation(np.flatnonzero(test.labels == label)), n) for label, n in enumerate(counts)]
    return test.select(torch.tensor(random.permutation(np.concatenate(rows))))


def rivals(model: GPEnsembleClassifier, probabilities: np.ndarray) -> dict[str, np.ndarray]:
    """Return the shares that other methods estimate from the same probabilities."""
    classes = probabilities.shape[1]
    found = {
        "counting": np.bincount(probabilities.argmax(1), minlength=classes) / len(probabilities),
        "EM": EMQ.EM(np.full(classes, 1 / classes), probabilities)[0],
    }
    held_out = model.model_.predictor.held_out.predictions.double().numpy()
    for bandwidth in BANDWIDTHS:
        unused = LogisticRegression().fit(held_out[:, 2:], held_out[:, 0].astype(int))  # It only names the classes.
        method = KDEyML(unused, fit_classifier=False, val_split=None, bandwidth=bandwidth)
        method.aggregation_fit(*LabelledCollection(held_out[:, 2:], held_out[:, 0].astype(int)).Xy)
        found[f"KDEy {bandwidth}"] = method.aggregate(probabilities)
    return found


def width_without_a_model(sample: np.ndarray, classes: int) -> float:
    """Return the mean width of Jeffreys' 90% intervals for a pile's shares, from the labels of a sample alone."""
    counts = np.bincount(sample, minlength=classes)
    low, high = betabinom.interval(0.9, IMAGES - len(sample), counts + 0.5, len(sample) - counts + 0.5)
    return float((high - low).mean() / IMAGES)


def measure(file: Path, shots: int, models: int) -> dict[str, float]:
    """Return the mean of each figure over some models and their piles."""
    pool, test = read(file)
    random = np.random.default_rng(shots)
    figures = defaultdict(list)
    for _ in range(models):
        train, others = draw(pool, test, [shots] * pool.classes, random, len(test.labels))
        model = GPEnsembleClassifier().fit(list(train.features.encoded), train.labels, prior=train.features.prior)
        for number in range(PILES_A_MODEL):
            rows = pile(others, random, is_outbreak=number % 2 == 0)
            arrays = list(rows.features.encoded), rows.features.prior
            labels = rows.labels.numpy()
            truth = np.bincount(labels, minlength=pool.classes) / IMAGES
            found = model.estimate_shares(*arrays)
            for name, shares in (rivals(model, model.predict_proba(*arrays)) | {"ours": found.shares}).items():
                figures[name].append(50 * abs(shares - truth).sum())
            helped = model.estimate_shares(*arrays, labels=dict(enumerate(labels[:50])))
            for suffix, one in (("", found), (" with 50 labels", helped)):
                holds = (one.low <= truth + 1e-9) & (truth - 1e-9 <= one.high)
                figures[f"holds{suffix}"].append(holds.mean())
                figures[f"width{suffix}"].append((one.high - one.low).mean())
                if number % 2 == 0:
                    figures[f"holds for the common class{suffix}"].append(holds[truth.argmax()])
            figures["width of 100 labels alone"].append(width_without_a_model(labels[:100], pool.classes))
    return {name: float(np.mean(values)) for name, values in figures.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", type=Path, nargs="+", help="Feature files with training and test rows.")
    parser.add_argument("--models", type=int, default=10)
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    targets = Targets()
    for shots, most_error in MOST_ERROR.items():
        results = {file.stem: measure(file, shots, args.models) for file in args.files}
        for name, figures in results.items():
            print(f"{name}, {shots} shots:", ", ".join(f"{key} {value:.3f}" for key, value in figures.items()))
        mean = {key: np.mean([figures[key] for figures in results.values()]) for key in next(iter(results.values()))}
        targets.check(f"error at {shots} shots", mean["ours"], at_most=most_error)
        for key in (key for key in mean if key.startswith("holds")):
            targets.check(f"{key}, at {shots} shots", mean[key], at_least=0.87)
        if shots == 16:
            targets.check("width at 16 shots", mean["width"], at_most=0.12)
        ratio = mean["width with 50 labels"] / mean["width of 100 labels alone"]
        targets.check(f"width with 50 labels over that of 100 alone, at {shots} shots", ratio, at_most=1)
    targets.finish()


if __name__ == "__main__":
    main()
