"""Child processes that read users' text for the server, so that no module can stall or crash it."""

from __future__ import annotations

import os
import resource
import threading
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from typing import Any, TypeVar

from loomtune.service.errors import ServiceError, past_limit
from loomtune.service.settings import Settings
from loomtune.tuner.children import ChildDiedError, ChildTimeoutError, Pool

_Result = TypeVar("_Result")
# Below the server, whose lookups are brief.
_NICENESS = 5


def _warm() -> None:
    for name in ("service.intake", "tuner.strategies", "tuner.workload"):
        import_module(f"loomtune.{name}")


def _within(memory_bytes: int, function: Callable[..., _Result], *arguments: Any) -> _Result:
    resource.setrlimit(resource.RLIMIT_DATA, (memory_bytes, resource.getrlimit(resource.RLIMIT_DATA)[1]))
    return function(*arguments)


class Children:
    def __init__(self, settings: Settings) -> None:
        self._timeout, self._memory_bytes = settings.max_parse_seconds, settings.max_parse_bytes
        self._pool = Pool(min(max(os.cpu_count() or 1, 2), 8), _NICENESS)
        threading.Thread(target=self._start_one, daemon=True).start()

    def compute(self, function: Callable[..., _Result], /, *arguments: Any) -> _Result:
        try:
            result: _Result = self._pool.call(_within, self._memory_bytes, function, *arguments, timeout=self._timeout)
            return result
        except MemoryError:
            raise past_limit(f"reading this took more than {self._memory_bytes:,} bytes", "max_parse_bytes") from None
        except ChildTimeoutError:
            raise past_limit(f"reading this took more than {self._timeout:g} seconds", "max_parse_seconds") from None
        except ChildDiedError as error:
            raise ServiceError(f"reading this failed, because {error}") from None

    def close(self) -> None:
        self._pool.retire()

    def _start_one(self) -> None:
        with suppress(ChildDiedError):
            self._pool.call(_warm)
