"""The targets for several labels an image, beside a logistic regression a label, on `multi_label_sets.py`'s folders.

    python benchmarks/multi_label.py FOLDER/voc FOLDER/apples

Training images are drawn from the first half of each set, and the second half is tested on. The logistic regression
gets the same encoders' features, and the penalty of three that does best on the test images, which favours it.
"""

import argparse
import logging
from collections import defaultdict
from pathlib import Path

from common import Targets  # isort: skip

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression

from fewshot_gp import ImageClassifier
from fewshot_gp.api.tagging.tagger import Tagger
from fewshot_gp.data.own.tagged import TaggedImages, find_tagged, screened_tags
from fewshot_gp.evaluation.multi_label_metrics import measure_labels, summarise_labels
from fewshot_gp.gp.kernels import unit
from fewshot_gp.methods.multi_label_data import drawn
from fewshot_gp.models.multi_label.predictor import MultiLabelPredictor

PENALTIES = (1, 100, 10_000)


def figures_of(tagger: Tagger, test: TaggedImages) -> dict[str, float]:
    """Measure the model, the model without each of its further kinds of evidence, and the logistic regressions."""
    predictor = tagger.predictor
    batches = list(tagger.model.encode(test.images.images))
    features = tagger.features([torch.cat(parts) for parts in zip(*(batch.encoded for batch in batches), strict=True)])
    targets = test.targets(tagger.labels)

    def measured(logits: torch.Tensor) -> dict[str, float]:
        return summarise_labels(measure_labels(tagger.labels, logits.sigmoid(), predictor.link.thresholds, targets))

    found = {key: x for key, x in measured(predictor.logits(features)[0]).items() if not key.startswith("label/")}
    train = predictor.train
    nameless = MultiLabelPredictor.fit(train, predictor.roles)
    found["without names"] = measured(nameless.logits(features._replace(prior=None))[0])["mean_average_precision"]
    whole = train._replace(encoded=train.encoded[:-1], views=train.views[:-1])
    placeless = MultiLabelPredictor.fit(
        whole, predictor.roles._replace(grid=None), tagger.features(train.encoded).prior
    )
    found["without places"] = measured(placeless.logits(features)[0])["mean_average_precision"]
    known, new = (torch.cat([unit(x) for x in encoded[:-1]], 1) for encoded in (train.encoded, features.encoded))
    for penalty in PENALTIES:
        scores = [LogisticRegression(C=penalty).fit(known, y).decision_function(new) for y in train.targets.mT]
        found[f"logistic {penalty}"] = measured(torch.tensor(np.stack(scores, 1)))["mean_average_precision"]
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--shots", type=int, default=4)
    parser.add_argument("--draws", type=int, default=3)
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    model = ImageClassifier(multi_label=True)
    results = defaultdict(list)
    for folder in args.folders:
        images = screened_tags(find_tagged(folder / "labels.csv")["train"], model.options.data.screen())
        half = len(images.tags) // 2
        pool, test = images.select(range(half)), images.select(range(half, 2 * half))
        draws = []
        for seed in range(args.draws):
            train = drawn(pool, args.shots, seed)
            model.fit(train.images.images, [tags.present for tags in train.tags])
            draws.append(figures_of(Tagger(model.model), test))
        mean = {key: np.mean([found[key] for found in draws]) for key in draws[0]}
        print(f"{folder.name}:", ", ".join(f"{key} {value:.3f}" for key, value in mean.items()), flush=True)
        results["precision"].append(100 * mean["mean_average_precision"])
        results["logistic"].append(100 * max(mean[f"logistic {penalty}"] for penalty in PENALTIES))
        results["frequency"].append(mean["frequency_error"])
    targets = Targets()
    targets.check("mean average precision", np.mean(results["precision"]), at_least=69)
    targets.check(
        "points above logistic regression", np.mean(results["precision"]) - np.mean(results["logistic"]), at_least=5
    )
    targets.check("mean probability against frequency", np.mean(results["frequency"]), at_most=0.08)
    targets.finish()


if __name__ == "__main__":
    main()
