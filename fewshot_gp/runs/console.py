"""What a command prints: messages, warnings and errors."""

import io
import logging
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from tqdm import tqdm
from typing_extensions import override

from fewshot_gp._util import discovery
from fewshot_gp.errors import FewShotError, explain
from fewshot_gp.runs.stopping import Stopped, on_signals, stop_now

_log = logging.getLogger("fewshot_gp")

COMMANDS = {
    "label": "Label a pile of images in the browser, with a model that learns as you go.",
    "train": "Fit a few-shot classifier, calibrate it and test it.",
    "predict": "Label images with a saved model.",
    "count": "Estimate each class's share of the images in a folder, with an interval.",
    "serve": "Serve a saved model, with a page to drop images on and a route for programs.",
    "add": "Make a new model from an old one and more labelled images.",
    "compare": "Say what a second model fixed and broke, and whether that is more than chance.",
    "evaluate": "Measure a saved model on labelled images, and write its report.",
    "export": "Write a model as one ONNX file, or with its encoders inside.",
    "embed": "Write images' features, to fit on them elsewhere.",
    "merge": "Join the parts that predict or embed wrote with --shard.",
    "prepare": "Fetch a run's data and weights and fill its cache, so that training needs no network.",
    "grid": "Do many runs from one file, and report on them.",
    "report": "Compare runs, averaged over seeds.",
    "dashboard": "Add a dashboard of the runs to a W&B project.",
    "slurm": "Copy the scripts that submit grids to SLURM, and the papers' grids.",
}

# Lightning's warnings that a user cannot act on, or that do not fit these runs.
_NOISE = (
    r"Checkpoint directory .* exists and is not empty",
    r"The number of training batches .* is smaller than the logging interval",
    r".*configure_optimizers` returned `None`",
    r"You're resuming from a checkpoint that ended before the epoch ended",
    r"`isinstance\(treespec, LeafSpec\)` is deprecated",
    r"The `srun` command is available on your system but is not used",
    r"Image size .* exceeds limit",  # Pillow's, before our own refusal.
)


class _Printer(logging.Handler):
    """Prints the package's messages. A warning that several steps of a command give is printed once."""

    def __init__(self) -> None:
        super().__init__()
        self._warned: set[str] = set()

    @override
    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if record.levelno < logging.WARNING:
            tqdm.write(message, file=sys.stderr)
        elif message not in self._warned:
            self._warned.add(message)
            tqdm.write(f"Warning: {message}", file=sys.stderr)


class Warnings(logging.Handler):
    """A logging handler that collects the package's warnings, to be stored with a run.

    Attributes:
        messages: Each distinct warning, in the order in which they came.
        departures: Those that say why the run cannot be compared with published figures. See `errors.DEPARTURE`.
    """

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.messages: list[str] = []
        self.departures: list[str] = []

    @override
    def emit(self, record: logging.LogRecord) -> None:
        if record.getMessage() in self.messages:
            return
        self.messages.append(record.getMessage())
        if getattr(record, "departure", False):
            self.departures.append(record.getMessage())


@contextmanager
def _attached(handler: logging.Handler) -> Iterator[None]:
    _log.addHandler(handler)
    try:
        yield
    finally:
        _log.removeHandler(handler)


@contextmanager
def collect_warnings() -> Iterator[Warnings]:
    """Yield a `Warnings` that collects what the package warns of inside the block."""
    collector = Warnings()
    with _attached(collector):
        yield collector


@contextmanager
def muted(mute: bool) -> Iterator[None]:
    """Silence a process that would only repeat the messages of a run's first process.

    It still prints an error that only it has met.

    Args:
        mute: Whether this is such a process. If not, nothing changes.
    """
    # These import torch, which the process that only hands out a grid's tasks must not.
    from fewshot_gp._util.progress import without_messages
    from fewshot_gp._util.ranks import SharedError

    if not mute:
        yield
        return
    try:
        with without_messages():
            yield
    except SharedError as error:
        raise SystemExit(1) from error
    except Stopped as error:
        raise SystemExit(128 + error.number) from error


@contextmanager
def command(
    stopped: str = "Stopped before the end. Run the same command to carry on.", plugins: Iterable[str] = ()
) -> Iterator[None]:
    """Run the block as a command, which prints the package's messages and ends without a traceback.

    A problem that the user can fix becomes one message and exit status 1. A signal becomes 128 plus its number.

    Args:
        stopped: What to print if a signal ends the command.
        plugins: Files or modules to import first.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):  # A name may not be text, or not in the terminal's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    _log.setLevel(logging.INFO)
    _log.propagate = False  # open_clip gives the root logger a handler, which would print everything twice.
    for name in ("pytorch_lightning", "lightning_fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    try:
        with _attached(_Printer()), warnings.catch_warnings(), on_signals(stop_now):
            for pattern in _NOISE:
                warnings.filterwarnings("ignore", pattern)
            discovery.load_given(plugins)
            yield
    except (FewShotError, OSError) as error:
        print(f"Error: {explain(error)}", file=sys.stderr)
        raise SystemExit(1) from error
    except Stopped as error:
        if stopped:
            print(stopped, file=sys.stderr)
        raise SystemExit(128 + error.number) from error
    finally:
        _log.propagate = True
