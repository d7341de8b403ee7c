"""What every route is given."""

from __future__ import annotations

from typing import Annotated

from fastapi import Depends
from starlette.requests import HTTPConnection

from loomtune.service.core import Service


# Asynchronous, because FastAPI would hand a plain function to a thread.
async def service_of(request: HTTPConnection) -> Service:
    service: Service = request.app.state.service
    return service


ServiceOf = Annotated[Service, Depends(service_of)]
