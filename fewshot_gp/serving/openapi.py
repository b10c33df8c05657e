"""The OpenAPI description of the serve command's routes."""

from collections.abc import Iterable
from typing import Any

from fewshot_gp._util.version import __version__

_TEXT = {"type": ["string", "null"]}
_NUMBER = {"type": ["number", "null"]}
_TRUTH = {"type": ["boolean", "null"]}
_NAMES = {"type": "array", "items": {"type": "string"}}
_BY_NAME = {"type": "object", "additionalProperties": {"type": "number"}}
_FIELDS: dict[str, tuple[dict[str, Any], str]] = {
    "path": (_TEXT, "The name under which the file was sent."),
    "label": (_TEXT, "The likeliest class."),
    "confidence": (_NUMBER, "The probability of that class."),
    "uncertainty": (_NUMBER, "How unfamiliar the image is, from 0 to 1."),
    "abstain": (_TRUTH, "Whether a person should look at the image."),
    "variance": (_NUMBER, "The posterior variance, if the method has one."),
    "set": (_NAMES, "The classes that cannot be ruled out."),
    "top": (_BY_NAME, "The likeliest classes, with their probabilities."),
    "examples": (_NAMES, "The labelled images that weighed most."),
    "labels": (_NAMES, "The labels that the image is given."),
    "probabilities": (_BY_NAME, "Every label's own probability."),
    "doubtful": (_NAMES, "The labels that are close to their thresholds."),
    "score": (_NUMBER, "How unlike the good images it is."),
    "p_value": (_NUMBER, "The chance that a good image scores at least as high."),
    "anomalous": (_TRUTH, "Whether the image is flagged."),
    "threshold": (_NUMBER, "The score above which an image is flagged."),
    "x": (_NUMBER, "The strangest place, in pixels from the left."),
    "y": (_NUMBER, "The strangest place, in pixels from the top."),
    "calibrated": (_TRUTH, "Whether the figures were checked on held-out images."),
    "error": (_TEXT, "Why the image cannot be read, or null."),
}


def description(title: str, fields: Iterable[str], limits: str) -> dict[str, Any]:
    """Return the OpenAPI 3.1 document.

    Args:
        title: The model's name.
        fields: The fields of its answers.
        limits: A sentence on how large a request may be.
    """
    answer = {name: _FIELDS[name][0] | {"description": _FIELDS[name][1]} for name in fields}
    answers = _object(answers={"type": "array", "items": _object(**answer)})
    file = {"type": "string", "format": "binary"}
    bodies = {"multipart/form-data": _object(images={"type": "array", "items": file}), "application/octet-stream": file}
    predict = {
        "operationId": "predict",
        "summary": "Answer image files.",
        "description": f"{limits} An unreadable image gets an answer with an error, and stops no other.",
        "requestBody": {"required": True, "content": {kind: {"schema": schema} for kind, schema in bodies.items()}},
        "responses": {
            "200": {
                "description": "An answer for each file, in order.",
                "content": {"application/json": {"schema": answers}},
            },
            "400": {"description": "The request has no file."},
            "403": {"description": "The secret is missing or wrong."},
            "413": {"description": "The request is too large, or has too many files."},
            "503": {"description": "The server is busy. Try again after the seconds in Retry-After."},
        },
    }
    health = {
        "operationId": "health",
        "summary": "Check the server.",
        "responses": {"200": {"description": "It runs."}},
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": title, "version": __version__},
        "paths": {"/predict": {"post": predict}, "/health": {"get": health}},
        "components": {"securitySchemes": {"secret": {"type": "http", "scheme": "bearer"}}},
        "security": [{"secret": []}],
    }


def _object(**properties: Any) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties)}
