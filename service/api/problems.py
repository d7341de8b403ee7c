"""Every error as an RFC 9457 problem document."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from loomtune.compiler.errors import RefusalError
from loomtune.service.errors import LIMIT, ServiceError
from loomtune.service.models import Problem, describe_errors

MEDIA_TYPE = "application/problem+json"
_CONTENT = {"content": {MEDIA_TYPE: {"schema": Problem.model_json_schema()}}}
DOCUMENTED: dict[int | str, dict[str, Any]] = {
    "4XX": {"description": "Not allowed, not found, past a limit (413, 429) or refused (422).", **_CONTENT},
    503: {"description": "The database cannot be used at the moment.", **_CONTENT},
}

log = logging.getLogger(__name__)


def problem(status: int, detail: str, code: str, headers: Mapping[str, str] | None = None, **place: Any) -> Response:
    # The detail may quote the user's text, which can spell half of a surrogate pair.
    detail = detail.encode(errors="backslashreplace").decode()
    document = Problem(title=HTTPStatus(status).phrase, status=status, detail=detail, code=code, **place)
    return Response(document.model_dump_json(exclude_none=True), status, headers, MEDIA_TYPE)


def _detail(http: Request, error: HTTPException) -> str:
    """The router's own failures hold only the name of their status."""
    if error.status_code not in (404, 405) or error.detail != HTTPStatus(error.status_code).phrase:
        return error.detail
    other = f", but there is one for {allowed}" if (allowed := (error.headers or {}).get("Allow")) else ""
    return f"there is no route {http.method} {http.scope['path']:.200}{other}; /docs lists the routes"


async def _answer(http: Request, error: Exception) -> Response:
    match error:
        case RefusalError():
            status = 413 if error.code == LIMIT else 422
            return problem(status, error.reason, error.code, line=error.line, column=error.column)
        case ServiceError():
            if error.status >= 500:
                log.error(str(error))
            # The reason names the database's host and user.
            is_stranger = http.app.state.service.settings.require_tokens and not hasattr(http.state, "scopes")
            detail = "the database cannot be used; the server's log says why" if is_stranger else str(error)
            return problem(error.status, detail, error.code, {"Retry-After": "5"} if error.status > 404 else None)
        case RequestValidationError():
            return problem(422, describe_errors(error.errors()), "invalid")
        case HTTPException():
            code = HTTPStatus(error.status_code).name.lower()
            return problem(error.status_code, _detail(http, error), code, error.headers)
        case ClientDisconnect():
            return problem(400, "the request was cut short", "incomplete")
    return problem(500, "an internal error, which the server's log describes", "internal")


def answer_with_problems(app: FastAPI) -> None:
    for kind in (RefusalError, ServiceError, RequestValidationError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _answer)
