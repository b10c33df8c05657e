"""The serve command, once its arguments are parsed."""

import ipaddress
import logging
import os
import re
import socket
import threading
import time
from argparse import Namespace
from typing import Any

from flask import Flask
from PIL import Image
from waitress import create_server, wasyncore

from fewshot_gp.api.jobs import open_job
from fewshot_gp.errors import FewShotError
from fewshot_gp.runs.stopping import on_signals
from fewshot_gp.saved import model_name
from fewshot_gp.serving.batching import MOST_REQUESTS
from fewshot_gp.serving.routes import MOST_BYTES, build_app
from fewshot_gp.web.access import new_secret
from fewshot_gp.web.pages import listen

log = logging.getLogger(__name__)

PORT = 8766
_SECRET_VARIABLE = "FEWSHOT_GP_SECRET"
_SPARE_THREADS = 8  # They answer the health route, and refuse requests, while all others wait for the model.
_MOST_SECONDS_TO_FINISH = 300


def serve(options: Namespace) -> None:
    """Serve a saved model until a signal stops the command."""
    secret = os.environ.get(_SECRET_VARIABLE) or new_secret()
    if not re.fullmatch(r"[A-Za-z0-9_-]{16,}", secret):
        raise FewShotError(f"{_SECRET_VARIABLE} must be 16 or more letters, digits, hyphens and underscores.")
    with listen(options.port, PORT, options.host) as listener:
        host, port = listener.getsockname()[:2]
        address = ipaddress.ip_address(host)
        job = open_job(options)
        list(job.answers([Image.new("RGB", (64, 64))]))  # This loads the encoders, and fails now if it cannot.
        is_local = host in ("127.0.0.1", "::1")
        app = build_app(job, model_name(options.model), secret, is_local)
        if not address.is_loopback:
            log.warning("Other computers can reach this server, and its traffic is not encrypted. Put HTTPS before it.")
        shown = socket.gethostname() if address.is_unspecified else f"[{host}]" if address.version == 6 else host
        _run(app, listener, f"Open http://{shown}:{port}/{secret}/")
    log.info("Stopped.")


def _run(app: Flask, listener: socket.socket, greeting: str) -> None:
    """Answer requests until a signal comes, and then finish those in hand. A second signal ends it at once."""
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)
    channels: dict[int, Any] = {}
    threads = MOST_REQUESTS + _SPARE_THREADS
    server = create_server(app, channels, sockets=[listener], threads=threads, max_request_body_size=MOST_BYTES)
    stopping = threading.Event()
    with on_signals(lambda _: stopping.set()):
        print(greeting, flush=True)
        while not stopping.is_set():
            wasyncore.loop(0.2, map=channels, count=1)
    server.del_channel()
    listener.close()
    deadline = time.monotonic() + _MOST_SECONDS_TO_FINISH
    is_busy = True
    while is_busy:
        if time.monotonic() > deadline:
            raise FewShotError(f"Some requests were not finished {_MOST_SECONDS_TO_FINISH} seconds after the signal.")
        wasyncore.loop(0.05, map=channels, count=1)
        is_busy = any(x.request or x.requests or x.total_outbufs_len for x in server.active_channels.values())
    server.task_dispatcher.shutdown()
    wasyncore.close_all(channels)
