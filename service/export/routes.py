"""`POST /v1/export`."""

from typing import Annotated

from fastapi import APIRouter, Request
from fastapi.responses import PlainTextResponse

from loomtune.service.api.access import READ
from loomtune.service.api.bodies import body_of, documented
from loomtune.service.api.context import ServiceOf
from loomtune.service.api.routes import _compiling
from loomtune.service.export import export
from loomtune.service.export.request import ExportRequest

router = APIRouter(prefix="/v1")


@router.post("/export", dependencies=[READ], openapi_extra=documented(ExportRequest), response_class=PlainTextResponse)
async def export_best(
    http: Request, service: ServiceOf, request: Annotated[ExportRequest, body_of(ExportRequest)]
) -> str:
    """The best record of the module that was sent, as the text of one file."""
    best = await _compiling(http, service.best, request)
    return await _compiling(http, service.compute, export, best, request.format, request.name)
