"""Fits the default recipe's priors to many small tasks, and writes `fewshot_gp/models/ensemble/priors.json`.

    python benchmarks/learn_priors.py FOLDER [--clones FOLDER] [--tasks 100]

It builds the sets of `development_sets.py` in FOLDER, and encodes them there with the default encoders. The first stage
then finds the hyperparameters that are best without any tuning. The second fits each task, and learns how confident to
be and how accurate the model is. Last, it fits the second stage again without each set in turn, and prints how well
calibrated that set then is.
"""

import argparse
import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from development_sets import FEATURE_SOURCES, SOURCES, feature_file
from tasks import Pool, cluttered, draw, varied, with_some_features
from torch import Tensor
from torch.nn.functional import one_hot, pad

from fewshot_gp.calibration.folds import Fold
from fewshot_gp.models.ensemble import priors
from fewshot_gp.models.ensemble.calibration import (
    GRID,
    accuracy_posterior,
    held_out_errors,
    log_likelihoods,
    logits,
    scale_posterior,
    with_errors,
)
from fewshot_gp.models.ensemble.choosing import choose_selection
from fewshot_gp.models.ensemble.model import structure_weights, with_middle_layers
from fewshot_gp.models.ensemble.objective import HeldOutLoss, Scalars, decode
from fewshot_gp.models.ensemble.selection import Selection
from fewshot_gp.models.ensemble.tuner import EnsembleTuner
from fewshot_gp.records import Examples, concatenate

Terms = Mapping[str, Sequence[str]]
"""For each prior, the summaries that its mean depends on."""

Coefficients = dict[str, dict[str, float]]

FILE = Path(priors.__file__).with_suffix(".json")
SETS = [name for name in (*SOURCES, *FEATURE_SOURCES) if name != "caltech"]  # Caltech101 is kept for testing.
HYPERPARAMETERS: Terms = {
    "inverse_temperature": ("one", "classes", "uneven"),
    "prototype_scale": ("one", "few", "classes", "skill", "variance"),
    "prior_scale": ("one", "few", "classes", "trust"),
    "power": ("one", "classes"),
    "width": ("one", "skill"),
    "rarity_scale": ("one", "chance*few", "chance*uneven"),
    "probabilities": ("one", "few", "classes", "trust", "variance"),
    "profiles": ("one", "classes"),
    "doubt": ("one",),
    "reliance": ("one", "trust"),
    "middle_layers": ("one", "few", "variance"),
}
# Where the search begins. Every other coefficient begins at 0.
START = {
    "width": {"one": 1.2},
    "power": {"one": -0.7},
    "middle_layers": {"one": -0.3, "variance": -0.8},  # Below the cap on their weight, where there is a gradient.
    "prior_scale": {"one": -0.7, "classes": 0.5},
    "probabilities": {"one": -2.8, "trust": 1.5},
    "profiles": {"one": -2.5},
    "doubt": {"one": -3.5},
    "reliance": {"one": -1.8},
}
CALIBRATION: Terms = {
    "scale": ("one", "classes", "uneven", "few"),
    "scale_spread": ("one", "missed"),
    "accuracy": ("one", "classes", "uneven"),
    "fewer_errors": ("one", "few", "classes"),
    "mismatch": ("few", "uneven", "classes", "missed"),
}
CALIBRATION_AT_ONE_SHOT: Terms = {
    "scale": (
        "one",
        "classes",
        "prior",
        "skill",
        "uneven",
        "spread",
        "peak",
        "variance",
        "layers",
        "variance*layers",
        "variance*classes",
        "views",
        "wobble",
        "middle_wobble",
    ),
    "scale_spread": ("one",),
    "accuracy": ("one", "classes", "skill", "spread", "wobble"),
}
SHOTS = (1, 1, 1, 1, 2, 2, 2, 3, 4, 8, 16)
TESTED = 200
MANY_CLASSES = 30
CAUTION = 0.025  # Each set's confidence aims this far below its accuracy, since too much is the worse fault.
CLUTTERED = "cluttered"
SCALES = torch.linspace(0, 6.5, 27).exp().double()
BELOW_THE_PRIOR = 2  # Labels that make a model worse than none would are the failure that users mind most.


def balanced(test: Examples) -> Tensor:
    """Return weights for the test rows, which sum to 1 and count every class alike."""
    weights = 1 / test.counts()[test.labels].double()
    return weights / weights.sum()


def on_the_test(train: Examples, test: Examples) -> HeldOutLoss:
    """Return the loss on a task's test rows. They get blank views, which are never read."""
    blank = train.views and tuple(x.new_zeros(len(test.labels), *x.shape[1:]) for x in train.views)
    is_tested = torch.arange(len(train.labels) + len(test.labels)) >= len(train.labels)
    return HeldOutLoss(concatenate(train, test._replace(views=blank)), Fold(is_tested, ~is_tested, balanced(test)))


def score(log_probabilities: Tensor, test: HeldOutLoss) -> Tensor:
    """Return the Brier score plus a third of the cross-entropy. The first alone would neglect the tails."""
    own = log_probabilities[..., range(len(test.labels)), test.labels]
    return (log_probabilities.exp().square().sum(-1) - 2 * own.exp() + 1 - own / 3) @ test.weights


@torch.no_grad()
def best_scale(z: Tensor, test: HeldOutLoss) -> Tensor:
    """Return the factor on the logits `z` that gives the test rows the best score."""
    return SCALES[score((SCALES[:, None, None] * z).log_softmax(-1), test).argmin()]


def zero_shot_score(test: HeldOutLoss) -> Tensor:
    """Return the score of the zero-shot classifier alone, or infinity without one."""
    if test.held_out_mean.prior is None:
        return torch.tensor(torch.inf)
    z = test.held_out_mean.prior.double() / 10
    return score((best_scale(z, test) * z).log_softmax(-1), test)


def draw_many(
    pool: Pool, count: int, random: np.random.Generator, shots: Sequence[int] = SHOTS
) -> Iterator[tuple[bool, Examples, Examples]]:
    """Yield tasks of many shapes, each after whether it is cluttered, as much of what users bring is."""
    for number in range(count):
        train, test = varied(pool.rows, random, int(random.choice(shots)))
        is_cluttered = number % 12 == 0
        yield is_cluttered, *(cluttered(train, test, random) if is_cluttered else (train, test))


def draw_large(pool: Pool, shots: Sequence[int], random: np.random.Generator) -> Iterator[tuple[Examples, Examples]]:
    """Yield a task of up to 100 classes for each entry of `shots` at which the set has many classes."""
    for count in shots:
        ways = min(100, int((pool.rows.counts() >= count + 4).sum()))
        if ways > MANY_CLASSES:
            yield draw(with_some_features(pool.rows, random), None, [count] * ways, random, 300)


class Untuned(NamedTuple):
    """One task, with all that the first stage needs to score hyperparameters on it."""

    test: HeldOutLoss
    summary: dict[str, float]
    weights: Tensor
    middle: Sequence[int]
    zero_shot_score: Tensor


def untuned_tasks(pool: Pool, count: int) -> list[Untuned]:
    """Draw the first stage's tasks from one set."""
    random = np.random.default_rng([0, *pool.name.encode()])
    drawn = [(train, test) for _, train, test in draw_many(pool, count, random)]
    drawn += draw_large(pool, [1, 1, 2, 4] * (count // 16), random)
    for _ in range(count // 5):  # A class of one image beside a large class is the one that is easily swallowed.
        counts = [1] * int(random.choice([1, 1, 2, 3])) + [min(24, int(pool.rows.counts().median()) - 4)]
        drawn.append(draw(with_some_features(pool.rows, random), None, counts, random, TESTED))
    tasks = []
    for train, test in drawn:
        middle = pool.middle_layers_of(train)
        train = Selection.usual(train).examples(train)  # Choosing among the views needs the priors that this learns.
        tested = on_the_test(train, test)
        weights = structure_weights(train.features, 0.05)
        tasks.append(Untuned(tested, priors.summarise(train, middle), weights, middle, zero_shot_score(tested)))
    return tasks


def untuned_loss(task: Untuned, means: Mapping[str, Tensor]) -> Tensor:
    """Return a task's score at the priors' `means`. It gets its best scale, since the second stage learns that."""
    scalars = torch.stack([means.get(name, torch.zeros(())) for name in Scalars._fields])
    shaping, ratio = priors.untuned(torch.stack([means[name] for name in priors.UNTUNED]))
    weights = with_middle_layers(task.weights, task.middle, ratio)
    hyper, link = decode(torch.cat([scalars, 0 * weights]), weights, None, shaping)
    z = logits(task.test.scores(hyper), link.width)
    scale = best_scale(z, task.test)
    loss = score((scale * z).log_softmax(-1), task.test)
    loss = loss + BELOW_THE_PRIOR * task.summary["skill"] * (loss - task.zero_shot_score).relu()
    return loss + 0.01 * (means["power"] - (scale / 50).log()).abs()


def first_stage(tasks: Sequence[Untuned], epochs: int = 8) -> Coefficients:
    """Fit the means of the hyperparameters' priors by Adam, on the tasks' test rows."""
    random = np.random.default_rng(0)
    start = {
        name: torch.tensor([START.get(name, {}).get(key, 0.0) for key in keys])
        for name, keys in HYPERPARAMETERS.items()
    }
    found = {name: values.clone().requires_grad_() for name, values in start.items()}
    optimizer = torch.optim.Adam(found.values())
    for epoch in range(epochs):
        optimizer.param_groups[0]["lr"] = 0.06 * (1 - epoch / epochs)
        for step, number in enumerate(random.permutation(len(tasks)), 1):
            task = tasks[number]
            means = {
                name: found[name] @ torch.tensor([priors.term(key, task.summary) for key in keys])
                for name, keys in HYPERPARAMETERS.items()
            }
            penalty = 2e-4 * sum((found[name] - start[name]).square().sum() for name in found)
            (untuned_loss(task, means) + penalty).backward()
            if step % 24 == 0:
                optimizer.step()
                optimizer.zero_grad()
    return named(found, HYPERPARAMETERS)


def named(values: Mapping[str, Tensor], terms: Terms, suffix: str = "") -> Coefficients:
    """Return each prior's coefficients under the names of its terms."""
    return {name + suffix: dict(zip(terms[name], x.tolist(), strict=True)) for name, x in values.items()}


class Fitted(NamedTuple):
    """One task after tuning.

    Attributes:
        source: The name of its set.
        summary: Its summaries.
        likelihoods: Those of its held-out rows, at each of the G log scales in `GRID`, [G].
        errors: The summary of its mistakes on those rows, [3].
        own: The probability of each of M test rows' class at each scale, [G, M].
        weights: The test rows' weights, [M].
        confidence: Their mean confidence at each scale, [G].
        accuracy: Their accuracy.
    """

    source: str
    summary: dict[str, float]
    likelihoods: Tensor
    errors: Tensor
    own: Tensor
    weights: Tensor
    confidence: Tensor
    accuracy: Tensor

    @property
    def is_one_shot(self) -> bool:
        """Whether no row could be held out."""
        return "spread" in self.summary


def fit(source: str, pool: Pool, train: Examples, test: Examples) -> Fitted:
    """Tune the recipe on one task, and score its test rows at every scale."""
    middle = pool.middle_layers_of(train)
    tuner = EnsembleTuner(train, middle_layers=middle, selection=choose_selection(train, middle))
    tuner.take_steps()
    evidence = tuner.evidence_at_the_point()
    test = test.select(slice(TESTED))
    with torch.no_grad():
        z = logits(on_the_test(tuner.train_set, test).scores(evidence.hyper), evidence.width)
    probabilities = (GRID.exp()[:, None, None] * z).softmax(-1)
    weights = balanced(test)
    padding = (0, TESTED - len(z))
    return Fitted(
        source,
        with_errors(evidence),
        log_likelihoods(evidence),
        held_out_errors(evidence),
        pad(probabilities[:, range(len(z)), test.labels], padding).float(),
        pad(weights, padding).float(),
        probabilities.amax(-1) @ weights,
        weights @ (z.argmax(1) == test.labels).double(),
    )


def fitted_tasks(pool: Pool, count: int) -> list[Fitted]:
    """Draw and fit the second stage's tasks from one set.

    Cluttered tasks count as a set of their own from 3 shots. With fewer, too little shows that they are cluttered.
    """
    random = np.random.default_rng([1, *pool.name.encode()])
    tasks = [*draw_many(pool, count, random), *draw_many(pool, count, random, [1])]
    tasks += [(False, train, test) for train, test in draw_large(pool, [1] * (count // 4), random)]
    return [
        fit(CLUTTERED if is_cluttered and train.counts().min() > 2 else pool.name, pool, train, test)
        for is_cluttered, train, test in tasks
    ]


class Calibration:
    """The second stage's tasks, side by side, and how well any coefficients calibrate them."""

    def __init__(self, tasks: Sequence[Fitted], terms: Terms) -> None:
        sources, summaries, *tensors = zip(*tasks, strict=True)
        self.likelihoods, self.errors, self.own, self.weights, self.confidence, self.accuracy = map(
            torch.stack, tensors
        )
        self.members = one_hot(torch.tensor(np.unique(sources, return_inverse=True)[1])).double()
        self.inputs = {
            name: torch.tensor([[priors.term(key, summary) for key in keys] for summary in summaries]).double()
            for name, keys in terms.items()
        }

    def means(self, found: Mapping[str, Tensor], name: str) -> Tensor:
        """Return the mean of one prior for each task. The bounds keep a line search from overflowing."""
        if name not in found:
            return torch.zeros_like(self.accuracy)
        return (self.inputs[name] @ found[name]).clamp(-10, 10)

    def scales(self, found: Mapping[str, Tensor]) -> Tensor:
        """Return each task's posterior on the log scales in `GRID`."""
        mean, spread = scale_posterior(lambda name: self.means(found, name), self.likelihoods)
        return (-((GRID - mean[:, None]) / spread[:, None]).square() / 2).softmax(1)

    def gaps(self, found: Mapping[str, Tensor]) -> Tensor:
        """Return each task's mean confidence minus its accuracy."""
        return (self.scales(found) * self.confidence).sum(1) - self.accuracy

    def loss(self, found: Mapping[str, Tensor]) -> Tensor:
        """Return the sum of the test rows' cross-entropy, the gaps, and how unlikely the number of right answers is."""
        own = (self.scales(found).float()[:, None] @ self.own)[:, 0]
        cross_entropy = -(own.clamp_min(1e-9).log() * self.weights).sum(1).mean()
        gaps = self.gaps(found)
        gaps_of_sets = (gaps + CAUTION) @ self.members / self.members.sum(0)
        right, wrong = accuracy_posterior(lambda name: self.means(found, name), self.errors)
        tested = 1 / self.weights.square().sum(1).double()
        after_testing = log_beta(right + tested * self.accuracy, wrong + tested * (1 - self.accuracy))
        surprise = (log_beta(right, wrong) - after_testing).mean()
        return cross_entropy + 4 * gaps.square().mean() + 8 * gaps_of_sets.square().mean() + surprise

    def solve(self) -> dict[str, Tensor]:
        """Return the coefficients with the least loss, by L-BFGS."""
        found = {name: x.new_zeros(x.shape[1]).requires_grad_() for name, x in self.inputs.items()}
        optimizer = torch.optim.LBFGS(found.values(), max_iter=80, line_search_fn="strong_wolfe")

        def closure() -> Tensor:
            optimizer.zero_grad()
            loss = self.loss(found) + 5e-4 * sum(x.square().sum() for x in found.values())
            loss.backward()
            return loss

        optimizer.step(closure)
        return {name: x.detach() for name, x in found.items()}


def log_beta(first: Tensor, second: Tensor) -> Tensor:
    """Return the logarithm of the beta function."""
    return first.lgamma() + second.lgamma() - (first + second).lgamma()


def repository_of(name: str) -> str:
    """Return where a set's images come from, since two sets from one place must be left out together."""
    return SOURCES[name].repository if name in SOURCES else name


def gaps_when_left_out(tasks: Sequence[Fitted], terms: Terms) -> dict[str, float]:
    """Return each set's mean confidence minus accuracy, under the coefficients that the other sets give."""
    gaps = {}
    for source in dict.fromkeys(task.source for task in tasks if task.source != CLUTTERED):
        others = [task for task in tasks if repository_of(task.source) != repository_of(source)]
        found = Calibration(others, terms).solve()
        gaps[source] = float(Calibration([task for task in tasks if task.source == source], terms).gaps(found).mean())
    return gaps


def second_stage(tasks: Sequence[Fitted]) -> Coefficients:
    """Fit the priors of the calibration, and print how they do on each set that is left out."""
    coefficients = {}
    for is_one_shot, terms, suffix in ((False, CALIBRATION, ""), (True, CALIBRATION_AT_ONE_SHOT, "_at_one_shot")):
        own = [task for task in tasks if task.is_one_shot == is_one_shot]
        coefficients |= named(Calibration(own, terms).solve(), terms, suffix)
        gaps = ", ".join(f"{name} {gap:+.3f}" for name, gap in gaps_when_left_out(own, terms).items())
        print(f"Confidence minus accuracy {'at one shot' if is_one_shot else 'with more shots'}: {gaps}", flush=True)
    return coefficients


def use(coefficients: Coefficients) -> None:
    """Make the recipe use these coefficients from now on, rounded as the file holds them."""
    for name, own in coefficients.items():
        priors.COEFFICIENTS[name] = {key: round(value, 3) for key, value in own.items()}


def write() -> None:
    """Write the coefficients that are in use to `priors.json`, with a line for each prior."""
    lines = (f"  {json.dumps(name)}: {json.dumps(own)}" for name, own in priors.COEFFICIENTS.items())
    FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--clones", type=Path, default=Path("data/clones"))
    parser.add_argument("--tasks", type=int, default=150, help="The number of tasks that each set gives to a stage.")
    args = parser.parse_args()
    pools = [Pool.read(feature_file(name, args.folder, args.clones)) for name in SETS]
    logging.disable(logging.WARNING)
    priors.COEFFICIENTS.clear()
    use(first_stage([task for pool in pools for task in untuned_tasks(pool, args.tasks)]))
    use(second_stage([task for pool in pools for task in fitted_tasks(pool, args.tasks)]))
    write()
    print(FILE.read_text())


if __name__ == "__main__":
    main()
