"""Writing the ONNX file, and checking it against the model."""

import json
import logging
import mmap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from PIL import Image

from fewshot_gp._util.outputs import Output
from fewshot_gp._util.progress import progress
from fewshot_gp.api.answers import Answer
from fewshot_gp.errors import FewShotError

if TYPE_CHECKING:
    import onnx_ir as ir

log = logging.getLogger(__name__)

FORMAT_VERSION = 2
MOST_CHECKED = 200
_MOST_BYTES = 2**31 - 2**24  # Of one protobuf message.
_SAME_LABEL = 0.99  # Below this share of equal labels, there is a warning.
_DIFFERENCE = 0.01  # From this difference in probability on, there is a warning.
_BROKEN = 0.1  # From this difference on, the file is not kept.


class Agreement(NamedTuple):
    """How closely the ONNX file's answers agree with the model's.

    Attributes:
        images: The number of images that were compared.
        same_label: The share of them with the same label.
        same_abstention: The share on which both abstain, or both answer.
        difference: The mean over images of the largest difference in a class's probability.
        same_set: The share of images with the same conformal set.
    """

    images: int
    same_label: float
    same_abstention: float
    difference: float
    same_set: float

    def __str__(self) -> str:
        return (
            f"the same label for {self.same_label:.1%}, abstains alike on {self.same_abstention:.1%}, has the "
            f"same set for {self.same_set:.1%}, and its probabilities differ by {self.difference:.4f} on average"
        )


def as_output(out: Path) -> Output:
    """Return the ONNX file `out` as an output of the export command, to check or to write."""
    return Output(out, "export", _is_exported)


def _is_exported(file: Path) -> bool:
    """Look for the two keys of our metadata, as protobuf spells them. That spares parsing up to 2 GiB."""
    with file.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return all(content.rfind(key) >= 0 for key in (b"\x0a\x07classes\x12", b"\x0a\x0eformat_version\x12"))


def made_up_images() -> list[Image.Image]:
    """Return five images of coloured blobs in several shapes, to check an export where there is no real image."""
    random = np.random.default_rng(0)
    sizes = [(300, 300), (400, 300), (250, 450), (700, 150), (60, 40)]
    return [Image.fromarray(random.integers(256, size=(5, 5, 3), dtype=np.uint8)).resize(size) for size in sizes]


def write(model: "ir.Model", classes: list[str], out: Path, cases: Sequence[tuple[Any, Answer]]) -> Agreement:
    """Write an ONNX file, and check with ONNX Runtime that it answers as the original model does.

    Args:
        model: The converted model.
        classes: The class names, which are stored in the file's metadata.
        out: The file to write.
        cases: For each image of the check, a function that reads it, and the original model's answer with the
            probabilities of all classes.

    Returns:
        How closely the two agree.

    Raises:
        FewShotError: If the model is too large for one file, or its answers differ widely. No file is then kept.
    """
    with writing(model, classes, out) as session:
        found = _compare(session, classes, cases)
        require_close(found)
    return found


def require_close(found: Agreement) -> None:
    """Refuse a file whose answers were `found` to differ widely from the model's, and warn if they differ a little."""
    if not found.difference < _BROKEN:
        raise FewShotError(f"The exported model's answers differ too much, so it was not kept: it gives {found}.")
    if found.same_label < _SAME_LABEL or found.difference >= _DIFFERENCE:
        log.warning("The exported model differs more than usual. Measure it on labelled images before you rely on it.")


@contextmanager
def writing(model: "ir.Model", classes: list[str], out: Path) -> Iterator[Any]:
    """Yield a session that runs a converted `model` of these `classes`, and keep it as `out` if all goes well."""
    import onnx_ir as ir
    import onnxruntime

    size = sum(x.const_value.nbytes for x in model.graph.initializers.values() if x.const_value is not None)
    if size > _MOST_BYTES:
        raise FewShotError(f"The model takes {size / 2**30:.1f} GiB, and one ONNX file holds 2. Try 8-bit weights.")
    model.metadata_props.update(classes=json.dumps(classes), format_version=str(FORMAT_VERSION))
    with as_output(out).writing() as scratch:
        scratch.write_bytes(ir.to_proto(model).SerializeToString())
        yield onnxruntime.InferenceSession(scratch, providers=["CPUExecutionProvider"])


def _compare(session: Any, classes: list[str], cases: Sequence[tuple[Any, Answer]]) -> Agreement:
    rows = []
    for read, answer in progress("Checking", "image", cases):
        probabilities, _, abstain, in_set = session.run(None, {"image": np.asarray(read())})
        exported: dict[str, float] = dict.fromkeys(classes, 0)
        for name, probability in zip(classes, probabilities, strict=True):
            exported[name] += probability  # Two classes may share a name.
        difference = np.abs([exported[name] - expected for name, expected in answer.top.items()]).max()
        same_label = classes[probabilities.argmax()] == answer.label
        same_set = {classes[number] for number in np.flatnonzero(in_set)} == set(answer.set)
        rows.append((same_label, abstain == answer.abstain, difference, same_set))
    return Agreement(len(rows), *np.mean(rows, 0).tolist())
