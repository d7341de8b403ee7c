"""The web page. Its files hold no data: the page asks /v1 for all of it, with the user's token."""

from pathlib import Path

from fastapi import APIRouter, HTTPException
from fastapi.responses import FileResponse

router = APIRouter(include_in_schema=False)

_FILES = {path.name: path for path in (Path(__file__).parent / "static").iterdir()}
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
# The page builds nodes and never parses markup. This has the browser hold it to that, and to this server.
_POLICY = "default-src 'self'; base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'"


@router.get("/static/{name}")
async def static_file(name: str) -> FileResponse:
    if (path := _FILES.get(name)) is None:
        raise HTTPException(404, "there is no such file")
    headers = {"Content-Security-Policy": _POLICY, "Cache-Control": "no-cache"}
    return FileResponse(path, headers=headers, media_type=_TYPES[path.suffix])


@router.get("/")
async def page() -> FileResponse:
    return await static_file("index.html")
