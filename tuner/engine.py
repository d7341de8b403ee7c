"""One device and the processes that build for it, kept warm from search to search."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self, TypeVar

from loomtune.compiler.errors import RefusalError
from loomtune.tuner import candidates, devices
from loomtune.tuner.build import Built
from loomtune.tuner.checking import station
from loomtune.tuner.checking.setup import HelperName, Setup, build_helper, helpers_for
from loomtune.tuner.children import Child, Pool
from loomtune.tuner.devices.host import usable_cores
from loomtune.tuner.records import Neighbour, Task, Trial
from loomtune.tuner.search import Search

_Result = TypeVar("_Result")
_MOST_BUILDERS = 32
# Builders give way to the process that feeds the device.
_BUILDER_NICENESS = 5
_START_SECONDS = 120
_COMMON_DTYPES = ("float32", "float16", "bfloat16")


class Engine:
    """Runs one search at a time. `processes` is how many kernels are built at once: by default, one for each core."""

    def __init__(self, target: str, device: int = 0, processes: int | None = None) -> None:
        devices.require_known(target)
        self._kind, self._ordinal = target, device
        cores = usable_cores()
        self.width = processes or min(cores - (target != "cpu" and cores > 4), _MOST_BUILDERS)
        # One builder is spare, so that the reference and the finalists need not queue behind candidates.
        self.pool = Pool(self.width + 1, _BUILDER_NICENESS)
        self.builders = ThreadPoolExecutor(self.width + 1, "loomtune-build")
        self.device_thread = ThreadPoolExecutor(1, "loomtune-device")
        self.station = Child()
        self._prepared_for: Setup | None = None
        self._helpers: dict[HelperName, Future[Built]] = {}
        self._search: Search | None = None
        self._lock = threading.Lock()
        self._warming = [self.builders.submit(self.pool.call, candidates.warm_up, target) for _ in self.pool.children]
        try:
            self.info = self.station.call(station.open_device, target, device, timeout=_START_SECONDS)
        except BaseException:
            self.close()
            raise
        self.request_helpers(_COMMON_DTYPES if target == "cuda" else _COMMON_DTYPES[:1])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._search is not None:
            self._search.close()
        for executor in (self.builders, self.device_thread):
            executor.shutdown(wait=False, cancel_futures=True)
        self.pool.retire()
        self.station.retire()
        for executor in (self.builders, self.device_thread):
            executor.shutdown()
        self.pool.close()
        self.station.close()

    def wait_until_warm(self) -> None:
        futures: list[Future[Any]] = [*self._warming, *self._helpers.values()]
        for future in futures:
            future.result()

    def search(
        self,
        task: Task,
        history: Sequence[Trial] = (),
        known: Sequence[Trial] = (),
        neighbours: Sequence[Neighbour] = (),
        spent_seconds: float = 0.0,
    ) -> Search:
        """`history` is this task's own trials so far. `known` trials are of earlier tasks on this very workload."""
        if self._search is not None:
            self._search.close()
        self._search = Search(self, task, history, known, neighbours, spent_seconds)
        return self._search

    def request_helpers(self, dtypes: Sequence[str]) -> dict[HelperName, Future[Built]]:
        with self._lock:
            for name in (names := helpers_for(dtypes)):
                if (future := self._helpers.get(name)) is None or (future.done() and future.exception()):
                    self._helpers[name] = self.builders.submit(self.pool.call, build_helper, name, self.info.target)
            return {name: self._helpers[name] for name in names}

    def prepare(self, setup: Setup) -> None:
        """On the device's thread: makes the station ready for this workload, replacing it first if it has died."""
        if not self.station.is_alive:
            self._prepared_for = None
            self.station.call(station.open_device, self._kind, self._ordinal, timeout=_START_SECONDS)
        if self._prepared_for is not setup:
            self._prepared_for = None
            wanted = self.request_helpers([operand.dtype for operand in setup.operands])
            self.on_station(station.begin, setup, {name: future.result() for name, future in wanted.items()})
            self._prepared_for = setup

    def on_station(self, function: Callable[..., _Result], *args: Any) -> _Result:
        try:
            return self.station.call(function, *args)
        except RefusalError:
            raise
        except Exception:
            # Whatever escaped the station's own judgement may have left the device unusable.
            self.station.close()
            raise

    def release(self) -> None:
        """On the device's thread: frees the last workload's memory."""
        self._prepared_for = None
        if self.station.is_alive:
            self.on_station(station.end)
