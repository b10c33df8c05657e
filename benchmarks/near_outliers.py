"""How well each score tells a new class from five known ones of its own kind: AUROC, and the share that is caught.

    python benchmarks/near_outliers.py FILE.npz... [--shots 8]

An outlier is caught if its score is beyond those of 95% of the known classes' images.
"""

import argparse
import logging
from collections import defaultdict
from pathlib import Path

import numpy as np
from sklearn.metrics import roc_auc_score
from tasks import draw, pooled
from torch import Tensor

from fewshot_gp.gp.kernels import unit
from fewshot_gp.models.ensemble.tuner import EnsembleTuner
from fewshot_gp.records import Examples, Features


def scores(train: Examples, new: Features) -> dict[str, Tensor]:
    model = EnsembleTuner(train).fit()
    found, encoders = model.predict(new), zip(model.hyper.weights, new.encoded, train.features.encoded, strict=True)
    return {
        "variance": found.uncertainty,
        "confidence": -found.probabilities.amax(1),
        "largest mean": -found.scores.amax(1),
        "nearest neighbour": -sum(w * unit(x) @ unit(known).mT for w, x, known in encoders).amax(1),
    }


def without_class(rows: Examples, label: int) -> Examples:
    """Its rows stay, but not its column of the prior."""
    prior, others = rows.features.prior, [other for other in range(rows.classes) if other != label]
    features = Features(rows.features.encoded, None if prior is None else prior[:, others])
    return Examples(features, rows.labels - (rows.labels > label).long(), len(others))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--shots", type=int, default=8)
    parser.add_argument("--draws", type=int, default=30)
    args, random = parser.parse_args(), np.random.default_rng(0)
    logging.disable(logging.WARNING)
    for file in args.files:
        pool, found = pooled(file), defaultdict(list)
        for _ in range(args.draws):
            train, test = draw(pool, None, [args.shots] * min(6, pool.classes), random)
            new = int(random.integers(train.classes))
            known, outlier = without_class(train.select(train.labels != new), new), (test.labels == new).numpy()
            for name, score in scores(known, without_class(test, new).features).items():
                x = score.numpy()
                found[name].append((roc_auc_score(outlier, x), np.mean(x[outlier] > np.quantile(x[~outlier], 0.95))))
        print(f"{file.stem}:", "; ".join("{} {:.2f}, {:.0%}".format(k, *np.mean(x, 0)) for k, x in found.items()))


if __name__ == "__main__":
    main()
