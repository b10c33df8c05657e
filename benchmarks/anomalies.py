"""Measures `AnomalyDetector` on good and defective parts, beside PatchCore and AnomalyDINO with the same encoder.

    python benchmarks/anomalies.py FOLDER [--only NAME...] [--parts accuracy baselines many speed]

FOLDER has the sets that `inspection_sets.py` builds. Up to 40 good and 40 defective test images of each are used.
`accuracy` also measures the threshold, the heat maps and added defects. `many` measures the
threshold from 40 good images, on other images of the training folder. `speed` needs a quiet machine.
"""

import argparse
import logging
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean

from common import Targets  # isort: skip

import numpy as np
from development_sets import shuffled
from inspection_sets import SETS

from fewshot_gp import AnomalyDetector
from fewshot_gp.api.inspection.answers import Inspection
from fewshot_gp.api.inspection.inspector import Inspector
from fewshot_gp.api.inspection.learning import add_images, fit_detector
from fewshot_gp.data.own.parts import Parts, find_parts, screened
from fewshot_gp.encoders.patches import Tokens
from fewshot_gp.evaluation.anomaly_metrics import Tested, measure_detector
from fewshot_gp.models.anomaly.detector import Detector
from fewshot_gp.models.anomaly.gp_detector import GPDetector
from fewshot_gp.models.anomaly.neighbours import AnomalyDINODetector, PatchCoreDetector

MAIN = ("bottle", "transistor", "toothbrush", "tire")
DRAWS = {1: 3, 4: 2, 16: 1}
TESTED = 40
ADDED = 4
BASELINES = {
    "PatchCore": PatchCoreDetector(),
    "PatchCore at 224 px": PatchCoreDetector(resolution=224),
    "AnomalyDINO": AnomalyDINODetector(turns=tuple(range(45, 360, 45))),
    "AnomalyDINO without rotations": AnomalyDINODetector(),
}
OPTIONS = AnomalyDetector().options
NETWORKS = OPTIONS.networks()
Figures = dict[str, float]


def some(images: Sequence[Path], count: int) -> list[Path]:
    """Return a fixed, random choice of images."""
    by_name = {f"{image.parent.name}/{image.name}": image for image in images}
    return [by_name[name] for name in shuffled(by_name)[:count]]


def fit(blank: Detector, good: Sequence[Path]) -> Inspector:
    return fit_detector(blank, screened({"train": Parts(good)}, OPTIONS.data.screen())["train"], NETWORKS, OPTIONS)


def draws(good: Sequence[Path]) -> Iterator[tuple[int, list[Path]]]:
    """Yield the number of good images and the images of each draw. Draws of one size share none."""
    for shots, count in DRAWS.items():
        for draw in range(count):
            yield shots, some(good, len(good))[draw * shots : (draw + 1) * shots]


class Test:
    """Test images, which go through the encoder only once for all models that look at them in the same way."""

    def __init__(self, parts: Parts) -> None:
        self.bad = some(parts.bad, TESTED)
        self.images = [*some(parts.good, TESTED), *self.bad]
        self.masks = parts.masks
        self.tokens: dict[object, list[list[Tokens]]] = {}

    def answers(self, model: Inspector) -> dict[Path, Inspection]:
        reader = model.extractor.reader
        key = *reader.looks, *reader.tilings
        if key not in self.tokens:
            self.tokens = {key: [batch.tokens for batch in model.extractor.batches(self.images, 1)]}
        threshold = model.detector.alarm().threshold
        answers = {}
        for image, tokens in zip(self.images, self.tokens[key], strict=True):
            (score,), (grid,) = model.detector.score(tokens)
            answers[image] = Inspection(
                str(image), float(score), None, bool(score > threshold), patch_scores=grid.numpy()
            )
        return answers

    def measure(self, answers: dict[Path, Inspection], without: Sequence[Path] = (), masks: bool = False) -> Figures:
        tested = [
            Tested(answer, image in self.bad, self.masks.get(image) if masks else None)
            for image, answer in answers.items()
            if image not in without
        ]
        return measure_detector(tested)


def of_the_default(good: Sequence[Path], test: Test) -> dict[str, dict[int, float]]:
    """Return each figure of the default detector by the number of good images, as means over the draws."""
    found: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for number, (shots, drawn) in enumerate(draws(good)):
        model = fit(GPDetector(), drawn)
        answers = test.answers(model)
        figures = test.measure(answers, masks=True)
        if shots > 1:
            added = test.bad[number % 4 * ADDED :][:ADDED]
            taught = add_images(model, screened({"train": Parts(bad=added)}, OPTIONS.data.screen())["train"])
            after, before = (test.measure(own, added)["auroc"] for own in (test.answers(taught), answers))
            figures["gain from defects"] = after - before
        for name, value in figures.items():
            found[name][shots].append(100 * value)
    return {name: {shots: fmean(values) for shots, values in own.items()} for name, own in found.items()}


def cell(by_shots: dict[int, float]) -> str:
    return " / ".join(f"{value:.1f}" for value in by_shots.values())


def accuracy(sets: dict[str, dict[str, Parts]], with_baselines: bool, targets: Targets) -> None:
    """Print each set's figures at 1 / 4 / 16 good images, and check the targets on the main four."""
    ours = {}
    theirs: dict[str, dict[str, float]] = defaultdict(dict)
    for name, stages in sets.items():
        test = Test(stages["test"])
        ours[name] = of_the_default(stages["train"].good, test)
        print(name, {key: cell(own) for key, own in ours[name].items() if not key.endswith("_images")}, flush=True)
        for title, blank in BASELINES.items() if with_baselines and name in MAIN else ():
            found = defaultdict(list)
            for shots, drawn in draws(stages["train"].good):
                found[shots].append(100 * test.measure(test.answers(fit(blank, drawn)))["auroc"])
            by_shots = {shots: fmean(values) for shots, values in found.items()}
            theirs[title][name] = fmean(by_shots.values())
            print(f"  {title}: {cell(by_shots)}", flush=True)
    if not ours.keys() >= set(MAIN):
        return
    mean = fmean(value for name in MAIN for value in ours[name]["auroc"].values())
    targets.check("the mean image AUROC", mean, at_least=91)
    for title, own in theirs.items():
        targets.check(f"the lead over {title}", mean - fmean(own.values()), at_least=2)
    targets.check("false alarms at 16 good images", fmean(ours[x]["false_alarms"][16] for x in MAIN), at_most=10)
    targets.check("catches at 16 good images", fmean(ours[x]["catches"][16] for x in MAIN), at_least=60)
    targets.check("the pixel AUROC on bottle at 4", ours["bottle"]["pixel_auroc"][4], at_least=97)
    for name in MAIN:
        targets.check(
            f"the gain from four defects on {name}", fmean(ours[name]["gain from defects"].values()), at_least=0
        )


def many(sets: dict[str, dict[str, Parts]], targets: Targets) -> None:
    """Fit on 40 good images, and count the false alarms among 40 others of the same folder."""
    rates = []
    for name, stages in sets.items():
        for draw in range(2):
            good = np.random.default_rng(draw).permutation(sorted(stages["train"].good)).tolist()
            answers = AnomalyDetector().fit(good[:40]).predict(good[40:80])
            rates.append(fmean(answer.anomalous for answer in answers))
            print(f"{name}: {rates[-1]:.1%} false alarms, calibrated: {answers[0].calibrated}", flush=True)
    targets.check("the false alarm rate from 40 good images", fmean(rates), at_most=0.05)


def speed(good: Sequence[Path], targets: Targets) -> None:
    """Time predicting against reading and encoding alone, after fitting on 16 good images and on all."""
    timed = good[:32]
    for count in (16, len(good)):
        start = time.perf_counter()
        detector = AnomalyDetector().fit(good[:count])
        fitted = time.perf_counter()
        detector.predict(timed[0])
        seconds = []
        for work in (detector.model.extractor.batches(timed, 16), detector.stream(timed)):
            begun = time.perf_counter()
            for _ in work:
                pass
            seconds.append((time.perf_counter() - begun) / len(timed))
        size = sum(x.nbytes for x in detector.model.saved.to_parts()[1].values()) / 1e6
        print(f"{count} good images: {fitted - start:.0f} s to fit, {size:.0f} MB, {seconds[1]:.3f} s for an image")
        targets.check("the time for an image, relative to its encoder's", seconds[1] / seconds[0], at_most=1.3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", default=list(SETS))
    parser.add_argument("--parts", nargs="+", choices=("accuracy", "baselines", "many", "speed"), default=["accuracy"])
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    sets = {name: find_parts(args.folder / name) for name in args.only}
    targets = Targets()
    if {"accuracy", "baselines"} & set(args.parts):
        accuracy(sets, "baselines" in args.parts, targets)
    if "many" in args.parts:
        many(sets, targets)
    if "speed" in args.parts:
        speed(sets[args.only[0]]["train"].good, targets)
    targets.finish()


if __name__ == "__main__":
    main()
