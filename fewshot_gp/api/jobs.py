"""What the commands that answer images do with each kind of saved model."""

import logging
from abc import ABC, abstractmethod
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

from PIL import Image
from typing_extensions import override

from fewshot_gp.api.answers import Answer, AnswerColumns
from fewshot_gp.api.command_models import (
    is_detector,
    is_multi_label,
    parsed_shares,
    reading_options,
    ready_detector,
    ready_model,
    ready_tagger,
    refuse_options,
)
from fewshot_gp.api.explaining.sheet import Sheet, contact_sheet
from fewshot_gp.api.image_model import ImageModel
from fewshot_gp.api.inspection.answers import Inspection, InspectionColumns
from fewshot_gp.api.inspection.inspector import Inspector, describe_threshold
from fewshot_gp.api.inspection.pages import inspection_sheet, overlay
from fewshot_gp.api.tagging.answers import MultiLabelAnswer, MultiLabelColumns
from fewshot_gp.api.tagging.pages import tag_sheet
from fewshot_gp.api.writing import Columns, in_order
from fewshot_gp.calibration.decisions import Policy
from fewshot_gp.data.own.parts import BAD, GOOD
from fewshot_gp.data.screening import Screen
from fewshot_gp.errors import FewShotError, listing
from fewshot_gp.images.reading import UnreadableImage
from fewshot_gp.images.scans import Scans
from fewshot_gp.records import ImageRecord

log = logging.getLogger(__name__)


class Review(NamedTuple):
    """What a person needs to check one answer.

    Attributes:
        labels: The labels that the image is given.
        headline: The answer in a few words.
        reasons: Sentences on why it needs a look, if it does.
        need: A number that is the higher the more it does.
    """

    labels: list[str]
    headline: str
    reasons: list[str]
    need: float


class Job(ABC):
    """A saved model with the options of a command, which answers images.

    Attributes:
        options: The parsed command line.
        columns: How the answers are written.
        orders: For each value of `--sort` that sorts finished answers, the key of `in_order`.
        kind: What messages call such a model.
        answer_class: The class of its answers.
        multi_label: Whether it may give an image several labels.
        classes: The labels that it gives.
        reader: The saved model with its encoders.
    """

    kind: ClassVar[str]
    answer_class: ClassVar[type]
    multi_label: ClassVar[bool] = False
    classes: list[str]
    reader: ImageModel | Inspector

    options: Namespace
    columns: Columns[Any]
    orders: ClassVar[dict[str, Callable[[Any], tuple[float, float]]]]

    @abstractmethod
    def answers(self, images: Iterable[Any], quick_start: bool = False) -> Iterator[Any]:
        """Yield an answer for each of the `images`. With `quick_start` there are so few that starting takes longest."""

    @abstractmethod
    def needs_a_look(self, answer: Any) -> bool:
        """Return whether a person should look at the image of an `answer`."""

    @abstractmethod
    def page(self, answers: Iterable[Any]) -> Sheet:
        """Return the page of those `answers` that most need a look."""

    @abstractmethod
    def summary(self, answered: int, flagged: int) -> str:
        """Return a sentence on so many `answered` images, of which so many were `flagged` for a look."""

    @abstractmethod
    def review(self, answer: Any) -> Review:
        """Return what a person needs to check the `answer` for a readable image."""

    @property
    def scans(self) -> Scans:
        """How images of many bits, bands or planes are read."""
        return self.reader.scans

    @property
    def learnt(self) -> Sequence[ImageRecord]:
        """The labelled images that the model has."""
        return self.reader.example_files.records

    def screen(self) -> Screen:
        """Return what checks labelled images, and reads them as the model does."""
        return self.reader.options.data.screen(self.reader.saved.encoding)

    def labels_of(self, answer: Any) -> list[str]:
        """Return the labels in an `answer`, or raise an error if its image cannot be read."""
        if answer.error is not None:
            raise UnreadableImage(answer.path, answer.error)
        return self.review(answer).labels

    def drawn_over(self, picture: Image.Image, answer: Any) -> Image.Image:
        """Return an image's `picture`, with any heat map that its `answer` has."""
        return picture

    def sorted(self, answers: Iterable[Any]) -> Iterable[Any]:
        """Return the `answers` in the order that `--sort` asks for."""
        order = self.orders.get(self.options.sort)
        return answers if order is None else in_order(answers, order)


class Classifying(Job):
    """The job of a model that gives each image one class."""

    kind = "a classifier"
    answer_class = Answer
    orders: ClassVar[dict[str, Callable[[Any], tuple[float, float]]]] = {
        "uncertainty": lambda answer: (-answer.uncertainty, -(answer.variance or 0)),
        "confidence": lambda answer: (answer.confidence, 0),
    }

    def __init__(self, options: Namespace) -> None:
        refuse_options(options, ["false_alarm_rate"], "a classifier")
        if options.sort == "score":
            raise FewShotError("--sort score is for a detector of defects. Sort by uncertainty or confidence.")
        self.options = options
        self.model = ready_model(options.model, options.encoders, options.support, **reading_options(options))
        self.model = self.model.with_shares(parsed_shares(options.shares))
        self.reader = self.model
        head = self.model.head
        self.classes = list(head.classes)
        self.columns = AnswerColumns(
            min(options.top, len(head.classes)), min(options.examples, len(head.images)), head.classes
        )
        if options.together:
            log.info("The images are judged together, so each answer depends on the others: it is transductive.")

    @override
    def answers(self, images: Iterable[Any], quick_start: bool = False) -> Iterator[Answer]:
        options = self.options
        return self.model.stream(
            images,
            top=options.top,
            examples=options.examples,
            coverage=options.coverage,
            abstain_rate=options.abstain_rate,
            cache=not options.no_cache,
            max_error=options.max_error,
            together=options.together,
            suggested_first=options.sort == "suggest",
            quick_start=quick_start,
        )

    @override
    def needs_a_look(self, answer: Answer) -> bool:
        return answer.abstain

    @override
    def review(self, answer: Answer) -> Review:
        confidence = answer.confidence or 0
        reasons = self.model.head.held_out.reasons(confidence, answer.variance, self._policy) if answer.abstain else []
        if reasons and answer.set[1:]:
            reasons.append(f"It could also be {listing(answer.set[1:], 3)}.")
        return Review([str(answer.label)], f"{answer.label}, {confidence:.0%}", reasons, -confidence)

    @override
    def page(self, answers: Iterable[Answer]) -> Sheet:
        options = self.options
        return contact_sheet(self.model, answers, self._policy, options.cards, options.sort, options.together)

    @property
    def _policy(self) -> Policy:
        return self.model.saved.policy.asked(self.options.coverage, self.options.abstain_rate, self.options.max_error)

    @override
    def summary(self, answered: int, flagged: int) -> str:
        return f"Labelled {answered:,} images, and abstained on {flagged:,}."


class Inspecting(Job):
    """The job of a model that finds defects."""

    kind = "a detector of defects"
    answer_class = Inspection
    orders: ClassVar[dict[str, Callable[[Any], tuple[float, float]]]] = {"score": lambda answer: (-answer.score, 0)}

    def __init__(self, options: Namespace) -> None:
        if options.sort not in (None, "score"):
            raise FewShotError(f"--sort {options.sort} is for classifiers. A detector of defects sorts by score.")
        self.options = options
        self.model = ready_detector(options, **reading_options(options))
        self.reader = self.model
        self.classes = [GOOD, BAD]
        self.columns = InspectionColumns()
        log.info(describe_threshold(self.model.detector, self.model.detector.alarm()))

    @override
    def answers(self, images: Iterable[Any], quick_start: bool = False) -> Iterator[Inspection]:
        return self.model.stream(images)

    @override
    def needs_a_look(self, answer: Inspection) -> bool:
        return answer.anomalous

    @override
    def review(self, answer: Inspection) -> Review:
        reasons = ["It is stranger than good images are, where the picture is coloured."] if answer.anomalous else []
        return Review([str(answer.label)], f"{answer.label}, score {answer.score:.2f}", reasons, answer.score or 0)

    @override
    def drawn_over(self, picture: Image.Image, answer: Inspection) -> Image.Image:
        return overlay(picture, answer)

    @override
    def page(self, answers: Iterable[Inspection]) -> Sheet:
        return inspection_sheet(self.model, answers, self.options.cards)

    @override
    def summary(self, answered: int, flagged: int) -> str:
        return f"Inspected {answered:,} images, and flagged {flagged:,}."


class Tagging(Job):
    """The job of a model that gives an image several labels."""

    kind = "a model of several labels"
    answer_class = MultiLabelAnswer
    multi_label = True
    orders: ClassVar[dict[str, Callable[[Any], tuple[float, float]]]] = {
        "uncertainty": lambda answer: (-answer.uncertainty, -answer.variance),
        "confidence": lambda answer: (-len(answer.doubtful), -answer.variance),
    }

    def __init__(self, options: Namespace) -> None:
        if options.sort not in (None, *self.orders):
            raise FewShotError(f"--sort {options.sort} is not for several labels. Sort by uncertainty or confidence.")
        self.options = options
        self.model = ready_tagger(options, **reading_options(options))
        self.reader = self.model.model
        self.classes = self.model.labels
        self.columns = MultiLabelColumns(self.classes)

    @override
    def answers(self, images: Iterable[Any], quick_start: bool = False) -> Iterator[MultiLabelAnswer]:
        return self.model.stream(images, not self.options.no_cache)

    @override
    def needs_a_look(self, answer: MultiLabelAnswer) -> bool:
        return answer.abstain

    @override
    def review(self, answer: MultiLabelAnswer) -> Review:
        def with_chances(names: list[str]) -> str:
            return ", ".join(f"{name} {answer.probabilities[name]:.0%}" for name in names)

        reasons = [f"It is unsure of {with_chances(answer.doubtful)}."] if answer.doubtful else []
        if (answer.variance or 0) > self.model.predictor.variance_limit:
            reasons.append("It is unlike the labelled images.")
        return Review(answer.labels, with_chances(answer.labels) or "no label", reasons, len(answer.doubtful))

    @override
    def page(self, answers: Iterable[MultiLabelAnswer]) -> Sheet:
        return tag_sheet(self.model, answers, self.options.cards)

    @override
    def summary(self, answered: int, flagged: int) -> str:
        return f"Labelled {answered:,} images, of which {flagged:,} need a look."


def open_job(options: Namespace) -> Job:
    """Open the saved model that a command's `options` name, whatever its kind."""
    if is_detector(options.model):
        return Inspecting(options)
    return Tagging(options) if is_multi_label(options.model) else Classifying(options)
