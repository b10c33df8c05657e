"""Comparing two saved models image by image, which tells far more than two separate intervals do."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from scipy.stats import binomtest

from fewshot_gp._util.progress import progress
from fewshot_gp.api.jobs import Inspecting, Job
from fewshot_gp.data.own.joining import joined, read_listings
from fewshot_gp.data.own.parts import BAD, GOOD, tested_parts
from fewshot_gp.data.own.tag_table import Tags
from fewshot_gp.data.own.tagged import TaggedImages, TagListing, find_tagged, screened_tags
from fewshot_gp.data.screening import Screen, near_copies
from fewshot_gp.errors import FewShotError, listing, suggestion

log = logging.getLogger(__name__)

_LEVEL = 0.05


class Case(NamedTuple):
    """One labelled image.

    Attributes:
        image: Its file.
        group: What it shares with the images that are not independent of it.
        truth: Its labels.
        answers: The labels that each of the two models gives it, without any whose truth is unknown.
    """

    image: Path
    group: object
    truth: frozenset[str]
    answers: tuple[frozenset[str], ...]

    @property
    def gain(self) -> int:
        """1 if the second model has fewer wrong labels than the first, −1 if it has more, and otherwise 0."""
        first, second = (len(answer ^ self.truth) for answer in self.answers)
        return (second < first) - (second > first)


class Tally(NamedTuple):
    """The number of a class's images, how many of them each model gets right, and how many were fixed and broken."""

    images: int
    first: int
    second: int
    fixed: int
    broken: int


@dataclass(frozen=True)
class Comparison:
    """Two models' answers for the same images.

    Attributes:
        names: The models' names.
        cases: The images.
        left_out: The number of further images that either model was trained on, or that share a group with one.
        multi_label: Whether an image may have several labels.
    """

    names: Sequence[str]
    cases: Sequence[Case]
    left_out: int
    multi_label: bool

    def changes(self) -> dict[str, list[Case]]:
        """Return the images that the second model has `fixed`, and those that it has `broken`, by class."""
        ordered = sorted(self.cases, key=lambda case: (sorted(case.truth), str(case.image)))
        return {kind: [case for case in ordered if case.gain == gain] for kind, gain in (("fixed", 1), ("broken", -1))}

    def p_value(self) -> float:
        """Return the chance of so uneven a result between equally good models.

        It is McNemar's exact test, on two sides. A group of related images has one vote.
        """
        for_first, for_second = self._votes()
        if not for_first + for_second:
            return 1.0
        return float(binomtest(for_second, for_first + for_second).pvalue)

    def _votes(self) -> tuple[int, int]:
        """Return the number of groups on which the first model is better, and that on which the second is."""
        gains: Counter[object] = Counter()
        for case in self.cases:
            gains[case.group] += case.gain
        return sum(gain < 0 for gain in gains.values()), sum(gain > 0 for gain in gains.values())

    def by_class(self) -> dict[str, Tally]:
        """Return each class's tally. With several labels an image, a label is judged on all the images."""
        names = {name for case in self.cases for name in case.truth.union(*case.answers if self.multi_label else ())}
        tallies = {}
        for name in sorted(names):
            cases = [case for case in self.cases if self.multi_label or name in case.truth]
            pairs = Counter(tuple((name in x) == (name in case.truth) for x in case.answers) for case in cases)
            both, fixed, broken = pairs[True, True], pairs[False, True], pairs[True, False]
            tallies[name] = Tally(len(cases), both + broken, both + fixed, fixed, broken)
        return tallies

    def sentences(self) -> list[str]:
        """Return the result in words."""
        first, second = self.names
        fixed, broken = map(len, self.changes().values())
        right = [sum(case.answers[n] == case.truth for case in self.cases) / len(self.cases) for n in (0, 1)]
        chance = self.p_value()
        if not fixed + broken:
            verdict = "No image tells them apart."
        elif chance <= _LEVEL:
            for_first, for_second = self._votes()
            better = second if for_second > for_first else first
            verdict = f"That is more than chance (p = {chance:.2g}): {better} is better."
            if (for_first, for_second) != (broken, fixed):
                verdict += f" Related images count once, which makes it {for_second:,} fixed and {for_first:,} broken."
        else:
            verdict = f"That could be chance (p = {chance:.2g}). More labelled images would tell."
        sentences = [
            f"Of {len(self.cases):,} images, {second} fixed {fixed:,} and broke {broken:,}. {verdict}",
            f"{first} gets {right[0]:.1%} right, and {second} {right[1]:.1%}.",
        ]
        if self.left_out:
            sentences.append(
                f"Left out {self.left_out:,} images that a model was trained on, or that are related to one."
            )
        return sentences


def compare_models(jobs: Sequence[Job], names: Sequence[str], places: Sequence[Path]) -> Comparison:
    """Run two models over labelled images, without those that either was trained on.

    Args:
        jobs: The models, which must be of one kind.
        names: What to call them.
        places: Class folders or label files. Where one has a test split, only that is used.
    """
    if type(jobs[0]) is not type(jobs[1]):
        raise FewShotError(f"{names[0]} is {jobs[0].kind}, and {names[1]} is {jobs[1].kind}. They cannot be compared.")
    classes = list(dict.fromkeys(name for job in jobs for name in job.classes))
    screen = jobs[1].screen()
    given = screened_tags(_listed(jobs[0], places, classes), screen, classes)
    if unknown := sorted({name for tags in given.tags for name in tags.present} - set(classes)):
        raise FewShotError(f"Neither model has the classes {listing(unknown)}.{suggestion(unknown[0], classes)}")
    twice = [image for image, tags in zip(given.images.images, given.tags, strict=True) if len(tags.present) > 1]
    if twice and not jobs[0].multi_label:
        raise FewShotError(f"{listing(twice, 3)} are each given with two labels. Keep one.")
    for name, job in zip(names, jobs, strict=True):
        if any(record.pixels_sha256 is None for record in job.learnt) or not job.learnt:
            log.warning(f"{name} does not know all its training images by their pixels, so those cannot be left out.")
    new = _unseen(given, jobs, screen)
    if not new.tags:
        raise FewShotError("A model was trained on every one of these images. Give other labelled images.")

    files = new.images.images
    groups: list[object] = [group or row for row, group in enumerate(new.images.groups)]
    for copy, original in near_copies([found.thumbnail for found in new.images.hashes], len(files)):
        if new.tags[copy] == new.tags[original] and not new.images.groups[copy]:
            groups[copy] = groups[original]
    answers = [
        [job.labels_of(answer) for answer in progress(name, "image", job.answers(files), total=len(files))]
        for name, job in zip(names, jobs, strict=True)
    ]
    cases = []
    for file, group, tags, *both in zip(files, groups, new.tags, *answers, strict=True):
        judged = [frozenset(label for label in labels if tags.target(label) in (0, 1)) for labels in both]
        cases.append(Case(file, group, tags.present, tuple(judged)))
    return Comparison(names, cases, len(given.tags) - len(new.tags), jobs[0].multi_label)


def _listed(job: Job, places: Sequence[Path], classes: list[str]) -> TagListing:
    """List the labelled images as a model of the `job`'s kind reads them."""
    if job.multi_label:
        return TagListing.joined(x.get("test") or x["train"] for x in (find_tagged(place, classes) for place in places))
    found = TagListing()
    if isinstance(job, Inspecting):
        for parts in map(tested_parts, places):
            for name, images in ((GOOD, parts.good), (BAD, parts.bad)):
                for image in images:
                    found.add(image, Tags(frozenset([name])), parts.groups.get(image))
        return found
    listings = read_listings(places, classes).values()
    whole = joined(
        [x._replace(stages={"test": x.stages.get("test") or x.stages.get("val") or x.merged()}) for x in listings]
    )
    for note in whole.notes:
        log.warning(note)
    for name, images in whole.merged().items():
        for image in images:
            found.add(image, Tags(frozenset([name])), whole.groups.get(image))
    return found


def _unseen(given: TaggedImages, jobs: Sequence[Job], screen: Screen) -> TaggedImages:
    """Return the images that neither model was trained on, and that share no group with one that was."""
    digests = {record.pixels_sha256 for job in jobs for record in job.learnt} - {None}
    images = given.images
    is_learnt = [
        found.digest in digests or screen.uncorrected_digest(image) in digests
        for image, found in zip(images.images, images.hashes, strict=True)
    ]
    groups = {record.group for job in jobs for record in job.learnt}
    groups.update(group for group, learnt in zip(images.groups, is_learnt, strict=True) if learnt)
    groups.discard(None)
    return given.select([row for row, group in enumerate(images.groups) if not is_learnt[row] and group not in groups])
