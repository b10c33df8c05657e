"""The HTTP routes of the serve command. They keep nothing of a request, and serve none of the user's files."""

import csv
import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from flask import Flask, Response, abort, jsonify, request
from werkzeug.exceptions import HTTPException, RequestEntityTooLarge

from fewshot_gp._util.text import to_cell
from fewshot_gp.api.explaining.pages import data_url
from fewshot_gp.api.jobs import Job
from fewshot_gp.api.writing import csv_cell
from fewshot_gp.data.own.tag_table import SEPARATOR
from fewshot_gp.errors import FewShotError
from fewshot_gp.images.reading import HeldImage, read_header, read_image
from fewshot_gp.serving.batching import Admission, Batcher
from fewshot_gp.serving.openapi import description
from fewshot_gp.web.access import guard
from fewshot_gp.web.pages import new_app

MOST_BYTES = 64 * 2**20
MOST_FILES = 64
_LIMITS = f"A request may have {MOST_FILES} files, and {MOST_BYTES // 2**20} MiB in all."
_PICTURE_SIDE = 280


def build_app(job: Job, title: str, secret: str, is_local: bool = True) -> Flask:
    """Return the web application of a saved model.

    Args:
        job: The model, with its options.
        title: Its name.
        secret: What every request must have, at the start of its path or as a bearer token.
        is_local: Whether to answer only requests for this computer's loopback names.
    """
    app = new_app(__name__)
    app.config.update(MAX_CONTENT_LENGTH=MOST_BYTES, MAX_FORM_PARTS=MOST_FILES)
    app.json.sort_keys = False  # type: ignore[attr-defined]  # The likeliest class comes first.
    guard(app, secret, is_local)
    admission = Admission()
    batcher = Batcher(job.answers, job.options.batch_size)

    @contextmanager
    def answered() -> Iterator[list[tuple[HeldImage, Any]]]:
        with admission.of(request.content_length or 0):
            images = _uploads()
            yield [(x, replace(answer, path=x.name)) for x, answer in zip(images, batcher(images), strict=True)]

    @app.get("/")
    def page() -> Response:
        return app.send_static_file("index.html")

    @app.get("/health")
    def health() -> Response:
        return jsonify(status="ok")

    @app.get("/model")
    def model() -> Response:
        limits = {"files": MOST_FILES, "bytes": MOST_BYTES}
        return jsonify(name=title, classes=job.classes, multi_label=job.multi_label, limits=limits)

    @app.get("/openapi.json")
    def openapi() -> Response:
        return jsonify(description(title, job.columns.record(job.answer_class(None, error="")), _LIMITS))

    @app.post("/predict")
    def predict() -> Response:
        with answered() as found:
            return jsonify(answers=[job.columns.record(answer) for _, answer in found])

    @app.post("/review")
    def review() -> Response:
        with answered() as found:
            return jsonify(cards=[_card(job, image, answer) for image, answer in found])

    @app.post("/spreadsheet")
    def spreadsheet() -> Response:
        with admission.of(request.content_length or 0):
            return Response(_spreadsheet(job, request.get_json()), mimetype="text/csv")

    @app.errorhandler(HTTPException)
    def say_why(error: HTTPException) -> tuple[Response, int, list[tuple[str, str]]]:
        reason = _LIMITS if isinstance(error, RequestEntityTooLarge) else error.description
        return jsonify(error=reason), error.code or 500, [x for x in error.get_headers() if x[0] != "Content-Type"]

    @app.errorhandler(FewShotError)
    def say_what_failed(error: FewShotError) -> tuple[Response, int]:
        return jsonify(error=str(error)), 422

    return app


def _uploads() -> list[HeldImage]:
    """Return the request's image files: those of a form under any field's name, or else its whole body."""
    if request.mimetype == "multipart/form-data":
        images = [HeldImage(file.read(), file.filename or "") for _, file in request.files.items(multi=True)]
    else:
        is_image = request.content_length and not request.is_json
        images = [HeldImage(request.get_data(cache=False), "")] if is_image else []
    if not images:
        abort(400, "There is no image file in the request. Send some as a form: curl -F images=@photo.jpg")
    return images


def _card(job: Job, image: HeldImage, answer: Any) -> dict[str, Any]:
    """Return what the page shows of one answer, and the cells from which it asks for a spreadsheet."""
    row = job.columns.row(answer)
    cells = [csv_cell(heading, row.get(heading)) or "" for heading in job.columns.header]
    card = {"name": image.name, "error": answer.error, "cells": cells}
    if answer.error is not None:
        return card
    picture = read_image(image, read_header(image, job.scans).reduction(_PICTURE_SIDE), job.scans)
    picture.thumbnail((_PICTURE_SIDE, _PICTURE_SIDE))
    shown = {"picture": data_url(job.drawn_over(picture, answer), _PICTURE_SIDE), "doubtful": job.needs_a_look(answer)}
    return card | shown | job.review(answer)._asdict()


def _spreadsheet(job: Job, rows: Any) -> str:
    """Return the CSV file that `predict` would write, with a person's `labels` and `checked` in each of the `rows`."""
    header = list(job.columns.header)
    stream = io.StringIO()
    writer = csv.writer(stream)
    writer.writerow(map(to_cell, header))
    try:
        for row in rows:
            cells = dict(zip(header, row["cells"], strict=True))
            cells["labels" if job.multi_label else "label"] = to_cell(SEPARATOR.join(row["labels"]))
            cells["checked"] = "x" if row["checked"] else ""
            writer.writerow(cells.values())
    except (KeyError, TypeError, ValueError):
        abort(400, "These rows are not of this model. Load the page again.")
    return "\ufeff" + stream.getvalue()
