"""What a model of several labels says of one image, and the columns in which that is written."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from typing_extensions import override

from fewshot_gp._util import workbooks
from fewshot_gp.api.writing import Columns
from fewshot_gp.data.own.tag_table import PROBABILITY, SEPARATOR


@dataclass(frozen=True)
class MultiLabelAnswer:
    """The labels of one image. For an unreadable image it has only the `path` and the `error`, and abstains.

    Attributes:
        path: The image's file, or None if it was given in memory.
        labels: The labels whose probabilities reach their thresholds, with the likeliest first. There may be none.
        probabilities: Every label's own probability. They need not sum to 1.
        doubtful: The labels that are close to their thresholds, on either side.
        abstain: Whether a person should look at the image, because a label is doubtful or the image is unfamiliar.
        uncertainty: How unfamiliar the image is, from 0 to 1: the rank of its variance among those of held-out images.
        variance: The posterior variance.
        calibrated: Whether every label had enough images for its probability to be checked on held-out ones.
        error: Why the image cannot be read, or None.

    Examples:
        >>> answer = MultiLabelAnswer("a.jpg", ["rust"], {"rust": 0.9, "scab": 0.3}, doubtful=["scab"])
        >>> "rust" in answer.labels, answer.probabilities["scab"]
        (True, 0.3)
    """

    path: str | None
    labels: list[str] = field(default_factory=list)
    probabilities: dict[str, float] = field(default_factory=dict)
    doubtful: list[str] = field(default_factory=list)
    abstain: bool = True
    uncertainty: float | None = None
    variance: float | None = None
    calibrated: bool | None = None
    error: str | None = None


class MultiLabelColumns(Columns[MultiLabelAnswer]):
    """The columns of the answers of a model with these `labels`."""

    brief_header = ("path", "labels", "doubtful", "abstain")
    brief_alignment = "<<<<"

    def __init__(self, labels: Sequence[str]) -> None:
        last = ["calibrated", "error", "checked", "guess", "full_path"]
        self.header = [*self.brief_header, "uncertainty", "variance", *(PROBABILITY + x for x in labels), *last]

    @override
    def record(self, answer: MultiLabelAnswer) -> dict[str, Any]:
        return asdict(answer)

    @override
    def row(self, answer: MultiLabelAnswer) -> dict[str, workbooks.Value]:
        labels = SEPARATOR.join(answer.labels)
        row = vars(answer) | {"labels": labels, "guess": labels, "doubtful": SEPARATOR.join(answer.doubtful)}
        return row | {PROBABILITY + name: value for name, value in answer.probabilities.items()}

    @override
    def brief(self, answer: MultiLabelAnswer) -> list[str]:
        if answer.error is not None:
            return [str(answer.path), f"unreadable: {answer.error}", "", "yes"]
        lists = (SEPARATOR.join(names) for names in (answer.labels, answer.doubtful))
        return [str(answer.path), *lists, "yes" if answer.abstain else ""]
