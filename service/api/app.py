"""Assembles the application."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from http import HTTPMethod

from anyio import CapacityLimiter
from fastapi import FastAPI
from fastapi_offline import FastAPIOffline
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from loomtune.service import web
from loomtune.service.api import operations, problems, routes
from loomtune.service.api.access import why_foreign
from loomtune.service.core import Service
from loomtune.service.export import routes as export_routes
from loomtune.service.settings import Settings

ROUTERS = (routes.router, operations.router, export_routes.router, web.router)

_HEADERS = [(b"x-content-type-options", b"nosniff"), (b"x-frame-options", b"DENY")]

log = logging.getLogger(__name__)


class _Gate:
    """Turns away other sites' requests, and counts and logs the rest."""

    def __init__(self, app: ASGIApp, settings: Settings, metrics: operations.Metrics) -> None:
        self._app = app
        self._settings = settings
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started, status = time.perf_counter(), 500

        async def observed(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message["headers"], *_HEADERS]
            await send(message)

        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        reason = why_foreign(Headers(scope=scope), scope["path"], self._settings)
        try:
            await (problems.problem(403, reason, "foreign") if reason else self._app)(scope, receive, observed)
        finally:
            # The route's pattern and a known method: what callers write must not reach a log or multiply the series.
            route = getattr(scope.get("route"), "path", "other")
            method = scope["method"] if scope["method"] in HTTPMethod.__members__ else "other"
            seconds = time.perf_counter() - started
            self._metrics.requests.labels(method, route, status).observe(seconds)
            if method != "GET" or status >= 400:
                fields = {"method": method, "route": route, "status": status, "milliseconds": round(seconds * 1e3, 1)}
                log.info("request", extra=fields)


def create_app(service: Service, is_closing: Callable[[], bool] = lambda: False) -> FastAPI:
    """Requests that wait for a job end early once `is_closing`."""
    # /docs shares an origin with the page that holds the user's token, so no other host may supply its scripts.
    app = FastAPIOffline(
        title="Loomtune",
        summary="Tunes tensor programs into fast, verified kernels.",
        # Of the interface, as in its paths.
        version="1",
        responses=problems.DOCUMENTED,
        redoc_url=None,
    )
    app.state.service = service
    app.state.is_closing = is_closing
    app.state.metrics = operations.Metrics(service.database)
    app.state.compile_threads = CapacityLimiter(16)
    app.add_middleware(_Gate, service.settings, app.state.metrics)
    problems.answer_with_problems(app)
    for router in ROUTERS:
        app.include_router(router)
    return app
