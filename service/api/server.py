"""Runs the API under uvicorn."""

from __future__ import annotations

import logging
import socket
from contextlib import ExitStack, closing

import uvicorn

from loomtune.service.api.access import is_loopback
from loomtune.service.api.app import create_app
from loomtune.service.api.children import Children
from loomtune.service.core import Service
from loomtune.service.errors import ServiceError
from loomtune.service.settings import Settings
from loomtune.service.store import tokens
from loomtune.service.worker.node import StopRequests, Supervisor

log = logging.getLogger(__name__)


def _listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address[:2], family=family, backlog=2048)
    except OSError as error:
        # Python adds the address to the system's words.
        cause = str(error.strerror).partition(" (")[0]
        raise ServiceError(
            f"cannot listen on {host} port {port}: {cause}; choose another with --port or --host"
        ) from None
    # Connections inherit this. Without it an answer's body waits 40 ms for its head to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def serve(settings: Settings, host: str, port: int, worker_target: str | None) -> None:
    # uvicorn raises the signal again when it has stopped, and the worker must still be given time to drain.
    stops = StopRequests()
    with ExitStack() as resources:
        listener = resources.enter_context(_listen(host, port))
        address, port = listener.getsockname()[:2]
        if not is_loopback(address):
            settings = settings.model_copy(update={"require_tokens": True})
        children = resources.enter_context(closing(Children(settings)))
        service = resources.enter_context(closing(Service(settings, children.compute)))
        if worker_target:
            # A process of its own, so that the search and the API never wait for each other.
            resources.enter_context(closing(Supervisor(worker_target, [0])))
        # Made now, so that the first job does not wait for it.
        database = service.queues.database
        if settings.require_tokens and not tokens.listed(database):
            log.warning("tokens are required and there are none yet: run `loomtune token create NAME`")
        app = create_app(service, is_closing=lambda: server.should_exit)
        config = uvicorn.Config(app, log_config=None, access_log=False, timeout_graceful_shutdown=5, lifespan="off")
        server: uvicorn.Server = uvicorn.Server(config)
        url = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
        log.info("serving", extra={"url": url, "database": str(database), "needs_tokens": settings.require_tokens})
        if not stops.count:
            server.run([listener])
