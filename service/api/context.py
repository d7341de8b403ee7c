"""What every route is given: the service, and threads on which to compile."""

from __future__ import annotations

from collections.abc import Callable
from typing import Annotated, TypeVar

from anyio import to_thread
from fastapi import Depends
from starlette.requests import HTTPConnection

from loomtune.service.core import Service

_Result = TypeVar("_Result")


# Asynchronous, because FastAPI would hand a plain function to a thread.
async def service_of(request: HTTPConnection) -> Service:
    service: Service = request.app.state.service
    return service


ServiceOf = Annotated[Service, Depends(service_of)]


async def compiling(http: HTTPConnection, function: Callable[..., _Result], *arguments: object) -> _Result:
    """On threads of their own, so that no number of modules waiting to be parsed leaves lookups without one."""
    return await to_thread.run_sync(function, *arguments, limiter=http.app.state.compile_threads)
