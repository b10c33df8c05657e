"""Answering concurrent requests together, and refusing those for which there is no room."""

import queue
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Any

from werkzeug.exceptions import ServiceUnavailable

MOST_REQUESTS = 24
MOST_BYTES_IN_HAND = 256 * 2**20
_LINGER = 0.01  # The seconds that a batch with room waits for a further request.


class Admission:
    """Counts the requests in hand and their bytes, so that overload gets a 503 instead of more memory."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._sizes: list[int] = []

    @contextmanager
    def of(self, size: int) -> Iterator[None]:
        """Hold a place for a request of `size` bytes during the block, or raise `ServiceUnavailable`."""
        with self._lock:
            if len(self._sizes) >= MOST_REQUESTS or sum(self._sizes) + size > MOST_BYTES_IN_HAND:
                raise ServiceUnavailable("The server is busy. Try again in a moment.", retry_after=1)
            self._sizes.append(size)
        try:
            yield
        finally:
            with self._lock:
                self._sizes.remove(size)


class Batcher:
    """Runs the model in one thread, on the images of all the requests that are waiting.

    Args:
        answer: Gives one answer for each of some images.
        batch_size: The number of images from which a batch takes no further request.
    """

    def __init__(self, answer: Callable[[list[Any]], Iterable[Any]], batch_size: int) -> None:
        self._answer = answer
        self._batch_size = batch_size
        self._waiting: queue.SimpleQueue[tuple[Sequence[Any], Future[list[Any]]]] = queue.SimpleQueue()
        threading.Thread(target=self._work, daemon=True).start()

    def __call__(self, images: Sequence[Any]) -> list[Any]:
        """Wait for the answers to one request's `images`, and return them."""
        result: Future[list[Any]] = Future()
        self._waiting.put((images, result))
        return result.result()

    def _work(self) -> None:
        while True:
            self._run_a_batch()  # Its images are freed when it returns.

    def _run_a_batch(self) -> None:
        requests = [self._waiting.get()]
        with suppress(queue.Empty):
            while sum(len(images) for images, _ in requests) < self._batch_size:
                requests.append(self._waiting.get(timeout=_LINGER))
        try:
            answers = list(self._answer([image for images, _ in requests for image in images]))
        except Exception as error:  # Each request raises it in its own thread.
            for _, result in requests:
                result.set_exception(error)
            return
        for images, result in requests:
            result.set_result(answers[: len(images)])
            del answers[: len(images)]
