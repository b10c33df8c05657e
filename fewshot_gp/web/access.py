"""Access control for the pages: a request needs the secret, and must not come from another site."""

import hmac
import secrets
from collections.abc import Iterable
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from flask import Flask, Response, abort, request

_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'; base-uri 'none'; form-action 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
_REFUSAL = "Open the whole address that the command printed. Its last part is a secret, which may change at each start."


def new_secret() -> str:
    """Return a secret for the page's address."""
    return secrets.token_hex(16)


def guard(app: Flask, secret: str, is_local: bool = True) -> None:
    """Serve the app's routes under `/<secret>/`, or with the secret as a bearer token, and refuse other sites.

    The secret is in the path because a browser would send a cookie to every other port of this machine too.
    Unless the app `is_local`, it may be reached under any host name, and through a proxy that adds HTTPS.
    """
    # Any port is accepted, since an SSH tunnel may change it. Other host names are refused to prevent DNS rebinding.
    app.config["TRUSTED_HOSTS"] = ["localhost", "127.0.0.1", "[::1]"] if is_local else None
    app.wsgi_app = _under_secret(app.wsgi_app, secret)  # type: ignore[method-assign, assignment]

    @app.before_request
    def refuse_other_sites() -> None:
        origins = [f"{scheme}://{request.host}" for scheme in (["http"] if is_local else ["http", "https"])]
        is_own_origin = request.headers.get("Origin", origins[0]) in origins
        is_from_elsewhere = request.headers.get("Sec-Fetch-Site", "none") not in ("none", "same-origin")
        is_opening_the_page = request.path == "/" and request.headers.get("Sec-Fetch-Mode") == "navigate"
        if not is_own_origin or (is_from_elsewhere and not is_opening_the_page):
            abort(403, "This page answers only itself.")

    @app.after_request
    def add_headers(response: Response) -> Response:
        response.headers.update(_HEADERS)
        response.headers.setdefault("Cache-Control", "no-store")
        return response


def _under_secret(inner: WSGIApplication, secret: str) -> WSGIApplication:
    """Wrap a WSGI app so that a request without the secret, in its path or as a bearer token, is refused."""

    def outer(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        if hmac.compare_digest(environ.get("HTTP_AUTHORIZATION", "").encode(), f"Bearer {secret}".encode()):
            return inner(environ | {"PATH_INFO": environ["PATH_INFO"].removeprefix(f"/{secret}")}, start_response)
        given, slash, rest = environ.get("PATH_INFO", "").removeprefix("/").partition("/")
        if not hmac.compare_digest(given.encode(), secret.encode()):
            return Response(_REFUSAL, 403, _HEADERS, mimetype="text/plain")(environ, start_response)
        if not slash:  # The page uses relative URLs, which need the trailing slash.
            return Response(status=302, headers={"Location": f"/{secret}/"})(environ, start_response)
        return inner(environ | {"SCRIPT_NAME": f"/{secret}", "PATH_INFO": f"/{rest}"}, start_response)

    return outer
