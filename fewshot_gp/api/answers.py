"""What a classifier says of one image, and the columns in which that is written."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from typing_extensions import override

from fewshot_gp._util import workbooks
from fewshot_gp.api.heads import Head, Judgement
from fewshot_gp.api.writing import Columns
from fewshot_gp.calibration.decisions import Policy
from fewshot_gp.data.own.restoring import class_headings
from fewshot_gp.models.pile.rare import NO_CLASS

_FIRST_COLUMNS = ("path", "label", "confidence", "uncertainty", "abstain", "variance", "set")


@dataclass(frozen=True)
class Answer:
    """What a model says of one image. For an unreadable image it has only the `path` and the `error`, and abstains.

    Attributes:
        path: The image's file, or None if it was given in memory.
        label: The likeliest class, also when the model abstains.
        confidence: The probability of that class.
        uncertainty: How unfamiliar the image is, from 0 to 1: the rank of its variance among those of held-out images.
            For a method without a variance, it is 1 − confidence.
        abstain: Whether a person should look at the image, because the model is unsure or the image is unfamiliar.
        variance: The posterior variance, if the method has one.
        set: The classes that cannot be ruled out (the conformal set), with the likeliest first.
        top: The likeliest classes, with their probabilities.
        examples: The labelled images that weighed most.
        calibrated: Whether the probabilities were checked on held-out images for a task like this one.
        error: Why the image cannot be read, or None.

    Examples:
        >>> answer = Answer("a.jpg", label="heron", confidence=0.97, abstain=False)
        >>> "ask a person" if answer.abstain else answer.label
        'heron'
    """

    path: str | None
    label: str | None = None
    confidence: float | None = None
    uncertainty: float | None = None
    abstain: bool = True
    variance: float | None = None
    set: list[str] = field(default_factory=list)
    top: dict[str, float] = field(default_factory=dict)
    examples: list[str] = field(default_factory=list)
    calibrated: bool | None = None
    error: str | None = None


class AnswerColumns(Columns[Answer]):
    """The columns of a classifier's answers.

    Args:
        top: How many of the likeliest classes to give.
        examples: How many labelled example images to give.
        classes: The model's class names. The header records those that a spreadsheet could rewrite.
    """

    brief_header = ("path", "label", "confidence", "uncertainty", "abstain", "set")
    brief_alignment = "<<>><<"

    def __init__(self, top: int, examples: int, classes: Sequence[str] = ()) -> None:
        rivals = [f"{name}_{rank}" for rank in range(2, top + 1) for name in ("label", "confidence")]
        shown = [f"example_{rank}" for rank in range(1, examples + 1)]
        last = ["calibrated", "error", "checked", "guess", "full_path", *class_headings(classes)]
        self.header = [*_FIRST_COLUMNS, *rivals, *shown, *last]

    @override
    def record(self, answer: Answer) -> dict[str, Any]:
        return asdict(answer)

    @override
    def row(self, answer: Answer) -> dict[str, workbooks.Value]:
        row = {name: getattr(answer, name) for name in (*_FIRST_COLUMNS, "calibrated", "error")}
        for rank, (label, confidence) in enumerate(list(answer.top.items())[1:], 2):
            row |= {f"label_{rank}": label, f"confidence_{rank}": confidence}
        for rank, example in enumerate(answer.examples, 1):
            row[f"example_{rank}"] = example
        return row | {"set": " | ".join(answer.set), "guess": answer.label}

    @override
    def brief(self, answer: Answer) -> list[str]:
        if answer.error is not None:
            return [str(answer.path), "", "", "", "yes", f"unreadable: {answer.error}"]
        figures = [f"{answer.confidence:.1%}", f"{answer.uncertainty:.2f}", "yes" if answer.abstain else ""]
        return [str(answer.path), str(answer.label), *figures, " | ".join(answer.set)]


class Together(NamedTuple):
    """What judging a pile together says of M of its images.

    Attributes:
        probabilities: [M, C].
        rare_rivals: Each image's likeliest other class when judged alone, if that is far rarer, or `NO_CLASS`, [M].
    """

    probabilities: Tensor
    rare_rivals: Tensor


def answers(
    paths: list[str | None],
    found: Judgement,
    head: Head,
    policy: Policy,
    top: int,
    examples: int,
    together: Together | None = None,
) -> Iterator[Answer]:
    """Yield an `Answer` for each of M readable images.

    Args:
        paths: The images' files, with None for one in memory.
        found: The model's judgement of each image alone.
        head: What made that judgement.
        policy: When to abstain, and how large the sets are.
        top: How many of the likeliest classes to list.
        examples: How many of the labelled images that weighed most to list.
        together: The judgement of the pile that the images belong to, if they are judged together.
    """
    alone = found.probabilities.cpu()
    probabilities = alone if together is None else together.probabilities.cpu()
    held_out = head.held_out
    names = head.classes
    ordered, order = probabilities.sort(dim=1, descending=True, stable=True)
    variance = torch.zeros(len(paths)) if found.variance is None else found.variance.cpu()
    uncertainty = 1 - ordered[:, 0] if held_out.variance is None else held_out.variance.rank(variance)
    abstains = held_out.abstains(probabilities, variance, policy.abstain_rate, policy.max_error)
    sets = held_out.sets(probabilities, policy.coverage)
    if together is not None:
        rivals = together.rare_rivals.cpu()
        is_rival = rivals[:, None] == torch.arange(len(names))
        sets |= held_out.sets(alone, policy.coverage) & is_rival
        is_doubtful_alone = held_out.abstains(alone, variance, policy.abstain_rate, policy.max_error)
        is_doubtful_alone |= alone.argmax(1) != order[:, 0]
        if policy.max_error is not None:  # The target was tested on single images, so each must pass alone too.
            abstains |= is_doubtful_alone
        elif policy.abstain_rate > 0:  # A class's being common must not pass an image that may be of a rare one.
            abstains |= is_doubtful_alone & (rivals != NO_CLASS)
    sets = sets.gather(1, order)
    influence = torch.empty(len(paths), 0) if found.influence is None else found.influence
    heaviest = influence.topk(min(examples, influence.shape[1])).indices.tolist()
    for row, path in enumerate(paths):
        likeliest: dict[str, float] = {}
        for label, probability in zip(order[row, :top].tolist(), ordered[row].tolist(), strict=False):
            likeliest[names[label]] = likeliest.get(names[label], 0) + probability  # ImageNet repeats two names.
        yield Answer(
            path=path,
            label=names[order[row, 0]],
            confidence=float(ordered[row, 0]),
            uncertainty=float(uncertainty[row]),
            abstain=bool(abstains[row]),
            variance=None if found.variance is None else float(variance[row]),
            set=[names[label] for label in order[row, sets[row]].tolist()],
            top=likeliest,
            examples=[head.images[number].name for number in heaviest[row]],
            calibrated=head.calibrated,
        )
