"""Starting a page: its Flask application, and the socket that it listens on."""

import errno
import mimetypes
import socket

from flask import Blueprint, Flask

from fewshot_gp.errors import FewShotError

LOOPBACK = "127.0.0.1"


def new_app(module: str) -> Flask:
    """Return an application that serves the `static` folder beside a `module`, and the shared files under `shared/`."""
    mimetypes.add_type("text/javascript", ".js")  # Windows' registry may say text/plain, which browsers refuse to run.
    app = Flask(module)
    app.register_blueprint(Blueprint("shared", __name__, static_folder="static", static_url_path="/shared"))
    return app


def listen(port: int | None, usual_port: int, host: str = LOOPBACK) -> socket.socket:
    """Return a socket that listens on `host`. With no `port`, it takes the `usual_port`, or else any free one."""
    if port is not None and not 0 <= port < 2**16:
        raise FewShotError(f"--port must be from 0 to 65535, but it is {port}.")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, usual_port if port is None else port), family=family)
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise FewShotError(f"This computer cannot listen on {host}: {error.strerror}.") from error
        if port is None:
            return listen(0, usual_port, host)
        raise FewShotError(f"The port {port} is in use. Choose another --port, or 0 for any.") from error
