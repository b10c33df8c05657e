"""Writing the ONNX file, and checking it against the model."""

import importlib
import json
import logging
import mmap
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from fewshot_gp._util.outputs import Output
from fewshot_gp._util.progress import progress
from fewshot_gp.api.answers import Answer
from fewshot_gp.api.export.graph import Graph
from fewshot_gp.errors import FewShotError, brief

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
MOST_CHECKED = 200
_MOST_BYTES = 2**31 - 2**24  # Of one protobuf message.
_SAME_LABEL, _DIFFERENCE, _BROKEN = 0.99, 0.01, 0.1


class Agreement(NamedTuple):
    """Of the ONNX file with the model.

    Attributes:
        images: How many were tried.
        same_label, same_abstention: Shares of them.
        difference: The mean over images of the largest difference in a class's probability.
    """

    images: int
    same_label: float
    same_abstention: float
    difference: float

    def __str__(self) -> str:
        return (
            f"the same label for {self.same_label:.1%}, abstains alike on {self.same_abstention:.1%}, and its "
            f"probabilities differ by {self.difference:.4f} on average"
        )


def as_output(out: Path) -> Output:
    """Return the ONNX file `out` as an output of the export command, to check or to write."""
    return Output(out, "export", _is_exported)


def _is_exported(file: Path) -> bool:
    """Look for the two keys of our metadata, as protobuf spells them. That spares parsing up to 2 GiB."""
    with file.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return all(content.rfind(key) >= 0 for key in (b"\x0a\x07classes\x12", b"\x0a\x0eformat_version\x12"))


def made_up_images() -> list[Image.Image]:
    """Blobs of colour in several shapes, for when no real image can be had."""
    random, sizes = np.random.default_rng(0), [(300, 300), (400, 300), (250, 450), (700, 150), (60, 40)]
    return [Image.fromarray(random.integers(256, size=(5, 5, 3), dtype=np.uint8)).resize(size) for size in sizes]


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter reports each step, and its own deprecations."""
    disabled = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(disabled)


def _softplus(x: Any, beta: float = 1.0, threshold: float = 20.0) -> Any:
    """onnxruntime has none in float64."""
    op = importlib.import_module("onnxscript").opset18

    zero, one, slope = (op.CastLike(op.Constant(value_float=float(number)), x) for number in (0, 1, beta))
    x = op.Mul(x, slope)
    return op.Div(op.Add(op.Max(x, zero), op.Log(op.Add(one, op.Exp(op.Neg(op.Abs(x)))))), slope)


@torch.no_grad()
def write(graph: Graph, method: str, classes: list[str], out: Path, cases: Sequence[tuple[Any, Answer]]) -> Agreement:
    """`cases` are ways to read an image, each with the model's answer over all classes. A broken file is not kept."""
    example = torch.zeros(50, 70, 3, dtype=torch.uint8)
    graph.eval()(example)  # What a method computes on first use must not be left as a traced tensor.
    try:
        with _quietly():
            program = torch.onnx.export(
                graph,
                (example,),
                input_names=["image"],
                output_names=["probabilities", "variance", "abstain"],
                dynamic_shapes=({0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC},),
                custom_translation_table={torch.ops.aten.softplus.default: _softplus},
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise FewShotError(f"This model of {method} cannot be exported: {brief(error.__cause__ or error)}") from error
    assert program is not None
    size = sum(x.const_value.nbytes for x in program.model.graph.initializers.values() if x.const_value is not None)
    if size > _MOST_BYTES:
        raise FewShotError(f"The model takes {size / 2**30:.1f} GiB, and one ONNX file holds 2. Try 8-bit weights.")
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # Stack traces, with this computer's paths.
    program.model.metadata_props.update(classes=json.dumps(classes), format_version=str(FORMAT_VERSION))
    with as_output(out).writing() as scratch:
        scratch.write_bytes(program.model_proto.SerializeToString())
        del program
        found = _compare(scratch, classes, cases)
        if not found.difference < _BROKEN:
            raise FewShotError(f"The exported model answers otherwise, and was not kept: it gives {found}.")
    if found.same_label < _SAME_LABEL or found.difference >= _DIFFERENCE:
        log.warning("The exported model differs more than usual. Measure it on labelled images before you rely on it.")
    return found


def _compare(file: Path, classes: list[str], cases: Sequence[tuple[Any, Answer]]) -> Agreement:
    import onnxruntime

    session, rows = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"]), []
    for read, answer in progress("Checking", "image", cases):
        probabilities, _, abstain = session.run(None, {"image": np.asarray(read())})
        own: dict[str, float] = dict.fromkeys(classes, 0)
        for name, probability in zip(classes, probabilities, strict=True):
            own[name] += probability
        difference = np.abs([own[name] - x for name, x in answer.top.items()]).max()
        rows.append((classes[probabilities.argmax()] == answer.label, abstain == answer.abstain, difference))
    return Agreement(len(rows), *np.mean(rows, 0).tolist())
