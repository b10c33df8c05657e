"""What a detector says of one image, and the columns in which that is written."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from PIL import Image
from typing_extensions import override

from fewshot_gp._util import workbooks
from fewshot_gp.api.writing import Columns
from fewshot_gp.data.own.parts import BAD, GOOD

_FIELDS = ("path", "label", "score", "p_value", "anomalous", "threshold", "x", "y", "calibrated", "error")


@dataclass(frozen=True)
class Inspection:
    """What a detector says of one image. An unreadable one has only the `path` and the `error`, and is flagged.

    Attributes:
        path: The image's file, or None if it was given in memory.
        score: How unlike the good images it is. A higher score is stranger.
        p_value: The chance that a good image scores at least as high.
        anomalous: Whether the p-value is at most the false alarm rate.
        threshold: The score above which that is so.
        calibrated: Whether there were enough good images to guarantee the rate. Otherwise the p-value rests on a model.
        size: The image's width and height.
        patch_scores: How strange each patch is, as a grid [rows, columns] that covers the whole image.
        error: Why the image cannot be read, or None.

    Examples:
        >>> import numpy as np
        >>> answer = Inspection("a.png", 0.4, 0.01, True, 0.2, False, (40, 20), np.float32([[0.1, 0.4]]))
        >>> answer.label, answer.heat_map.shape, (answer.x, answer.y)
        ('defective', (20, 40), (30, 10))
    """

    path: str | None
    score: float | None = None
    p_value: float | None = None
    anomalous: bool = True
    threshold: float | None = None
    calibrated: bool | None = None
    size: tuple[int, int] | None = None
    patch_scores: np.ndarray | None = field(default=None, repr=False, compare=False)
    error: str | None = None

    @property
    def label(self) -> str | None:
        """`defective` if the image is anomalous, and otherwise `good`."""
        if self.error is not None:
            return None
        return BAD if self.anomalous else GOOD

    @property
    def heat_map(self) -> np.ndarray | None:
        """The patch scores, interpolated to one for each pixel of the image, [height, width]."""
        return None if self.size is None else self.heat_map_at(self.size)

    @property
    def x(self) -> int | None:
        """The distance of the strangest patch's centre from the image's left edge, in pixels."""
        return self._strangest_place()[0]

    @property
    def y(self) -> int | None:
        """The distance of the strangest patch's centre from the image's top edge, in pixels."""
        return self._strangest_place()[1]

    def heat_map_at(self, size: tuple[int, int]) -> np.ndarray:
        """Return the heat map [height, width] of a readable image that has been resized to this width and height."""
        assert self.patch_scores is not None
        return np.array(Image.fromarray(self.patch_scores).resize(size, Image.Resampling.BILINEAR))

    def _strangest_place(self) -> tuple[int, int] | tuple[None, None]:
        if self.patch_scores is None or self.size is None:
            return None, None
        rows, columns = self.patch_scores.shape
        row, column = divmod(int(self.patch_scores.argmax()), columns)
        return int((column + 0.5) / columns * self.size[0]), int((row + 0.5) / rows * self.size[1])


class InspectionColumns(Columns[Inspection]):
    """The columns of a detector's answers."""

    header = (*_FIELDS, "checked", "guess", "full_path")
    brief_header = ("path", "score", "p-value", "anomalous")
    brief_alignment = "<>><"

    @override
    def record(self, answer: Inspection) -> dict[str, Any]:
        return {name: getattr(answer, name) for name in _FIELDS}

    @override
    def row(self, answer: Inspection) -> dict[str, workbooks.Value]:
        return self.record(answer) | {"guess": answer.label}

    @override
    def brief(self, answer: Inspection) -> list[str]:
        if answer.error is not None:
            return [str(answer.path), "", "", f"unreadable: {answer.error}"]
        return [str(answer.path), f"{answer.score:.3f}", f"{answer.p_value:.3f}", "yes" if answer.anomalous else ""]
