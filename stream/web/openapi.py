"""Adds authentication, error responses and examples to FastAPI's OpenAPI document.

The examples use ids from the graph that is currently served, so they run without editing.
"""

import copy
from typing import Any

import numpy as np

from ripplewalk.engine.vectors.views import is_candidate
from ripplewalk.stream.query.space import EmbeddingSpace
from ripplewalk.stream.web import guard, schema

Json = dict[str, Any]

_STATUS_DESCRIPTIONS = {
    400: "The body cannot be parsed.",
    401: "`http.token` is set, and the request's token is missing or wrong.",
    403: "The request is cross-site, or `http.host` is not loopback and `http.token` is not set.",
    404: "The ids are unknown.",
    409: "The vertex is untrained, or a requested snapshot is still being written.",
    413: f"The body exceeds {schema.MAX_BODY_BYTES:,} bytes.",
    414: f"The query string exceeds {guard.MAX_QUERY_BYTES:,} bytes.",
    415: "The body is not sent as `application/json`.",
    422: "The JSON is invalid, or a field is unknown, invalid or exceeds its limit.",
    429: f"There are more than {guard.MAX_CONCURRENT_REQUESTS} concurrent requests.",
    500: "The snapshot could not be written.",
    501: "The endpoint or option requires the graph, which a replica does not have.",
    503: "There are no vectors to serve yet, or this daemon is a standby.",
}
# Each path's error statuses, in addition to those implied by a query string or a body.
_STATUSES_BY_PATH = {
    "/v1/vectors": [404, 503],
    "/v1/ids": [503],
    "/v1/similar": [404, 409, 501, 503],
    "/v1/recommend": [501, 503],
    "/v1/score": [404, 503],
    "/v1/neighbours": [404, 501, 503],
    "/v1/surprises": [501, 503],
    "/v1/snapshots": [409, 500, 501, 503],
    "/v1/map": [503],
}
_SCAN_ROWS = 4096


def build_openapi_document(generated: Json, space: EmbeddingSpace | None) -> Json:
    """Return a copy of `generated` with security, errors and examples for `space`."""
    completed = copy.deepcopy(generated)
    components = completed["components"]
    components["securitySchemes"] = {
        "token": {"type": "http", "scheme": "bearer", "description": "`http.token`, if it is set."}
    }
    models = components["schemas"]
    del models["HTTPValidationError"], models["ValidationError"]  # app.py replaces that response
    for error in (schema.Error, schema.UnknownIdsError):
        models[error.__name__] = error.model_json_schema()

    ids = _select_example_ids(space)
    for path, operations in completed["paths"].items():
        if path in guard.MONITORING_PATHS:
            continue
        for operation in operations.values():
            operation["security"] = [{"token": []}, {}]
            _add_errors(operation, _STATUSES_BY_PATH.get(path, []))
            _add_examples(operation, models, ids)
    return completed


def _add_errors(operation: Json, path_statuses: list[int]) -> None:
    statuses = {401, 403, 429, *path_statuses}
    if "parameters" in operation:
        statuses |= {414, 422}
    if "requestBody" in operation:
        statuses |= {400, 413, 415, 422}
    for status in sorted(statuses):
        error_model = schema.UnknownIdsError if status == 404 else schema.Error
        reference = {"$ref": f"#/components/schemas/{error_model.__name__}"}
        operation["responses"][str(status)] = {
            "description": _STATUS_DESCRIPTIONS[status],
            "content": {"application/json": {"schema": reference}},
        }


def _add_examples(operation: Json, models: Json, ids: list[str]) -> None:
    """Add examples for the fields that hold vertex ids. Every other field has a default."""
    for parameter in operation.get("parameters", []):
        if parameter["name"] == "id":
            parameter["example"] = ids if parameter["schema"].get("type") == "array" else ids[0]
    if "requestBody" in operation:
        body = operation["requestBody"]["content"]["application/json"]
        # An optional body is a union of its model and null.
        reference = body["schema"].get("anyOf", [body["schema"]])[0]["$ref"]
        fields = models[reference.rpartition("/")[2]]["properties"]
        pair = [ids[0], ids[-1]]
        values = {"id": ids[0], "ids": ids, "recent": ids[1:], "pairs": [pair], "k": 5}
        body["example"] = {name: value for name, value in values.items() if name in fields}


def _select_example_ids(space: EmbeddingSpace | None) -> list[str]:
    """Return up to two trained ids that are printable, so that a one-line input can hold them."""
    example_ids: list[str] = []
    if space:
        ids = space.vectors.ids
        for start in range(0, ids.row_count, _SCAN_ROWS):
            rows = np.arange(start, min(start + _SCAN_ROWS, ids.row_count))
            vertex_ids = ids.vertex_ids[rows[is_candidate(space.vectors, rows)]].tolist()
            example_ids += [
                vertex_id for vertex_id in vertex_ids if vertex_id and vertex_id.isprintable()
            ]
            if len(example_ids) >= 2:
                break
    return example_ids[:2] or ["alice", "bob"]
