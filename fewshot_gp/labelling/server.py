"""The HTTP routes of the labelling page. Of the user's files, they serve only the photos being labelled."""

from collections.abc import Sequence
from typing import Any, TypeVar

from flask import Flask, Response, abort, jsonify, request
from werkzeug.exceptions import HTTPException

from fewshot_gp._util.files import value_digest
from fewshot_gp.errors import FewShotError, explain
from fewshot_gp.labelling.cards import Cards
from fewshot_gp.labelling.results import Results
from fewshot_gp.labelling.session import Change, Session
from fewshot_gp.labelling.state import Conflict
from fewshot_gp.labelling.status import status_of, why_unmatched
from fewshot_gp.web.access import guard
from fewshot_gp.web.pages import new_app

T = TypeVar("T")

_MOST_AT_ONCE = 200
_PATIENCE = 0.3  # Seconds that new suggestions wait for a fit of the newest labels, before the one before it is used.


def build_app(session: Session, secret: str) -> Flask:
    """Return the web application of a session, which answers under `/<secret>/` alone."""
    app = new_app(__name__)
    app.config["MAX_CONTENT_LENGTH"] = 2**22
    guard(app, secret)
    results = Results(session)
    _add_views(app, session, results)
    _add_actions(app, session, results)

    @app.errorhandler(HTTPException)
    @app.errorhandler(FewShotError)
    @app.errorhandler(OSError)
    def say_why(error: Exception) -> tuple[Response, int]:
        if isinstance(error, HTTPException):
            return jsonify(error=error.description), error.code or 500
        if isinstance(error, OSError):
            return jsonify(error=explain(error)), 500
        return jsonify(error=str(error)), 409 if isinstance(error, Conflict) else 422

    return app


def _add_views(app: Flask, session: Session, results: Results) -> None:
    """Add the routes that change nothing."""

    @app.get("/")
    def page() -> Response:
        return app.send_static_file("index.html")

    @app.get("/image/<any(small, large):size>/<photo_id>")
    def image(size: str, photo_id: str) -> Response:
        jpeg = session.pictures.jpeg(session.photo(photo_id), size)
        # A changed photo gets another id, so a cached picture is never out of date.
        return Response(jpeg, mimetype="image/jpeg", headers={"Cache-Control": "private, max-age=3600"})

    @app.get("/api/pile")
    def pile() -> Response:
        folder = session.folder
        return jsonify(
            id=value_digest([str(folder.root.resolve()), str(folder.label_file.resolve())])[:16],
            title=folder.root.resolve().name,
            file=str(folder.label_file),
            out=str(folder.out),
        )

    @app.get("/api/status")
    def status() -> Response:
        return jsonify(status_of(session, results))

    @app.post("/api/suggest")
    def suggest() -> Response:
        return jsonify(Cards(session, _PATIENCE).suggested(_count(), set(_texts("pending"))))

    @app.post("/api/cards")
    def cards() -> Response:
        return jsonify(Cards(session).of_ids(_texts("ids")[:_MOST_AT_ONCE]))

    @app.post("/api/grid")
    def grid() -> Response:
        return jsonify(Cards(session, _PATIENCE).likeliest(_given("name", str), _count()))

    @app.post("/api/review")
    def review() -> Response:
        part = _given("part", str)
        if part == "doubted":
            return jsonify(_one_page(Cards(session, patience=None).doubted()))
        cards = Cards(session)
        found = _one_page(cards.for_review(part, _given("name", str | None)))
        return jsonify(found | {"items": cards.of(found["items"])})

    @app.post("/api/left-out")
    def left_out() -> Response:
        found = _one_page(session.snapshot.catalogue.left_out)
        return jsonify(found | {"items": [[file.name, file.reason] for file in found["items"]]})

    @app.post("/api/unmatched")
    def unmatched() -> Response:
        found = _one_page(session.snapshot.unmatched)
        rows = [[record.path, record.label, why_unmatched(session, record)] for record in found["items"]]
        return jsonify(found | {"items": rows})


def _add_actions(app: Flask, session: Session, results: Results) -> None:
    """Add the routes that change something. Each answers with the new `status`, and with the `step` to undo it by."""

    def done(**answer: Any) -> Response:
        return jsonify(status=status_of(session, results), **answer)

    @app.post("/api/label")
    def label() -> Response:
        changes = [
            Change(
                photo_id=_given("id", str, change),
                label=_given("label", str | None, change),
                before=_given("before", str | None, change),
                is_skipped=bool(_given("is_skipped", bool | None, change)),
                is_confirmed=bool(_given("is_confirmed", bool | None, change)),
                is_suggested=bool(_given("is_suggested", bool | None, change)),
                may_add_class=bool(_given("may_add_class", bool | None, change)),
            )
            for change in _given("changes", list)
        ]
        return done(**session.label(changes, _given("seen", int))._asdict())

    @app.post("/api/leave-out")
    def leave_out() -> Response:
        is_left_out = _given("is_left_out", bool)
        return done(step=session.leave_out(_given("id", str), _given("name", str), is_left_out, _given("seen", int)))

    @app.post("/api/use-saved-file")
    def use_saved_file() -> Response:
        return done(step=session.use_saved_file(_given("id", int)))

    @app.post("/api/add-class")
    def add_class() -> Response:
        return done(step=session.add_class(_given("name", str)))

    @app.post("/api/rename-class")
    def rename_class() -> Response:
        return done(step=session.rename_class(_given("old", str), _given("name", str), _given("seen", int)))

    @app.post("/api/merge-class")
    def merge_class() -> Response:
        return done(step=session.merge_class(_given("old", str), _given("into", str | None), _given("seen", int)))

    @app.post("/api/undo")
    def undo() -> Response:
        session.undo(_given("step", str))
        return done()

    @app.post("/api/dismiss")
    def dismiss() -> Response:
        with session.lock:
            session.notices.dismiss(_given("id", int))
        return done()

    @app.post("/api/save")
    def save() -> Response:
        results.save(_given("kind", str))
        return done()


def _given(key: str, kind: Any, within: Any = None) -> Any:
    """Return a value of the request's JSON, or of an object `within` it, and refuse one of another type."""
    within = request.get_json() if within is None else within
    if not isinstance(within, dict) or not isinstance(within.get(key), kind):
        abort(400, f"The request has no valid {key}.")
    return within.get(key)


def _texts(key: str) -> list[str]:
    """Return a list of strings from the request's JSON, and refuse any other value."""
    values = _given(key, list)
    if not all(isinstance(value, str) for value in values):
        abort(400, f"The request has no valid {key}.")
    return values


def _count() -> int:
    return max(1, min(_given("count", int), _MOST_AT_ONCE))


def _one_page(items: Sequence[T]) -> dict[str, Any]:
    """Return the items from the requested `start` on, or the last page if there are no longer so many."""
    size = _count()
    start = max(0, _given("start", int))
    if start >= len(items):
        start = max(0, len(items) - size)
    return {"items": items[start : start + size], "start": start, "total": len(items)}
