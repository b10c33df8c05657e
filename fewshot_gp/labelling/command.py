"""The label command, once its arguments are parsed."""

import logging
import socket
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from waitress import create_server

from fewshot_gp._util.destinations import require_writable
from fewshot_gp._util.locks import locked
from fewshot_gp.api.starting import StartingModel
from fewshot_gp.errors import FewShotError, listing
from fewshot_gp.labelling.catalogue import Catalogue
from fewshot_gp.labelling.classes import class_name
from fewshot_gp.labelling.folder import Folder, LeftOut
from fewshot_gp.labelling.journal import journal_of
from fewshot_gp.labelling.notices import Notices, counted
from fewshot_gp.labelling.places import find_label_file, remember_label_file, results_folder
from fewshot_gp.labelling.server import build_app
from fewshot_gp.labelling.session import Session
from fewshot_gp.labelling.store import LabelStore
from fewshot_gp.runs.stopping import Stopped
from fewshot_gp.web.access import new_secret
from fewshot_gp.web.pages import listen

log = logging.getLogger(__name__)

PORT = 8765
_THREADS = 12  # Two tabs open six connections each.


def label(options: Namespace, settings: dict[str, Any]) -> None:
    """Serve the labelling page until the command is stopped.

    Args:
        options: The command's arguments.
        settings: Those of `ImageClassifier`, for encoding the photos.
    """
    root = options.folder
    if not root.is_dir():
        raise FewShotError(f"There is no folder {root}.")
    file = options.labels or find_label_file(root)
    folder = Folder(root, file, options.out or results_folder(file))
    classes = [class_name(name) for name in (options.classes or "").split(",") if name.strip()]
    if options.model is not None:
        start = StartingModel.load(options.model, **settings)
        classes = [*map(class_name, start.train.classes), *classes]
        settings = {"start": start}
    with listen(options.port, PORT) as listener, open_session(folder, classes, settings) as session:
        if options.labels is None:
            remember_label_file(root, file)
        with suppress(Stopped):
            _serve(session, listener)
    if session.file_problem:
        log.warning(
            f"{session.file_problem} All labels are in {journal_of(file)}, and it catches up at the next start."
        )
    else:
        log.info(f"The labels are in {file}. The same command carries on.")


@contextmanager
def open_session(folder: Folder, classes: Sequence[str], settings: dict[str, Any]) -> Iterator[Session]:
    """Lock and read the labels, encode the photos, and yield the running session.

    Args:
        folder: The folder of photos, with the paths of its label file and its results.
        classes: Class names to add to those that are already stored.
        settings: Those of `ImageClassifier`, for encoding the photos.
    """
    file = folder.label_file
    if file.suffix.lower() != ".csv":
        raise FewShotError(
            f"The labels are kept in a CSV file, and {file} does not end in .csv. "
            "Save a workbook as CSV UTF-8, and give that file as --labels."
        )
    require_writable(file.parent, "--labels")
    if folder.out.resolve() == folder.root.resolve():
        raise FewShotError(f"The results would lie among the images of {folder.root}. Choose another --out.")
    require_writable(folder.out)
    scan = folder.scan()
    if not scan.photos:
        raise FewShotError(f"There are no images in {folder.root}.{_examples(scan.left_out)}")
    with _locked(file):
        notices = Notices()
        store = LabelStore(file, folder.root)
        store.read_file(notices)  # A file with an error stops the command before the long work.
        store.offer_classes(classes)
        catalogue = Catalogue.encoded(scan, **settings)
        if pictures := [left_out for left_out in catalogue.left_out if left_out.is_picture]:
            log.warning(f"Left out {counted(len(pictures), 'file')}, which the page lists.{_examples(pictures)}")
        with closing(Session(folder, catalogue, store, notices)) as session:
            if unmatched := [record.path for record in session.snapshot.unmatched]:
                log.warning(
                    f"These rows of {file} have no photo in the pile, and are not used: {listing(unmatched, 3)}."
                )
            yield session


def _examples(left_out: Sequence[LeftOut]) -> str:
    return "".join(f"\n  {file.name}: {file.reason}" for file in left_out[:3])


@contextmanager
def _locked(file: Path) -> Iterator[None]:
    """Lock a label file against other label commands. If it is a symbolic link, lock its target too."""
    refusal = f"Another label command is writing {file}. Open its page, or choose other --labels."
    file.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        for place in dict.fromkeys([file.parent.resolve() / file.name, file.resolve()]):
            lock = place.with_name(f".{place.name}.lock")
            stack.enter_context(locked(lock, refusal, guards=[place, journal_of(place)]))
        yield


def _serve(session: Session, listener: socket.socket) -> None:
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)  # It would warn whenever a grid's pictures queue.
    port = listener.getsockname()[1]
    secret = new_secret()
    with closing(create_server(build_app(session, secret), sockets=[listener], threads=_THREADS)) as server:
        log.info(f"Each label is saved in {session.folder.label_file}, and Ctrl+C stops.")
        log.info(f"From another computer, first run: ssh -L {port}:127.0.0.1:{port} THIS_HOST")
        print(f"Open http://127.0.0.1:{port}/{secret}/", flush=True)
        server.run()
