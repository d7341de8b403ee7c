"""Runs workers until told to stop: one in this process, or one in a child process for each device."""

from __future__ import annotations

import logging
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterable
from contextlib import closing

from loomtune.service.settings import Settings

_REFUSED = 2
_LONGEST_PAUSE = 30.0

log = logging.getLogger(__name__)


class StopRequests:
    """Counts SIGTERM and SIGINT. The first asks to drain, and the second to stop at once."""

    def __init__(self) -> None:
        self.count = 0
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self.add)

    def add(self, *_: object) -> None:
        self.count += 1

    def add_when_orphaned(self) -> None:
        """A supervisor holds the other end of standard input, which closes however it dies."""
        threading.Thread(target=lambda: self.add(os.read(0, 1)), daemon=True).start()


def run_worker(settings: Settings, target: str, device: int, stops: StopRequests) -> None:
    from loomtune.service.core import Service
    from loomtune.service.worker.process import Worker
    from loomtune.tuner.engine import Engine

    with Engine(target, device) as engine, closing(Service(settings)) as service:
        worker = Worker(settings, service.queues, service.signals, engine)
        try:
            while not stops.count:
                time.sleep(0.1)
            worker.drain()
            deadline = time.monotonic() + settings.drain_seconds
            while not worker.is_idle() and stops.count == 1 and time.monotonic() < deadline:
                time.sleep(0.02)
        finally:
            worker.stop()


class Supervisor:
    """Keeps a worker process running for each device. One that is refused, as for a missing compiler, stays down."""

    def __init__(self, target: str, devices: Iterable[int]) -> None:
        self.was_refused = False
        self._closed = threading.Event()
        self._lock = threading.Lock()
        self._children: dict[int, subprocess.Popen[bytes]] = {}
        self._threads = [threading.Thread(target=self._keep, args=(target, each), daemon=True) for each in devices]
        for thread in self._threads:
            thread.start()

    def is_running(self) -> bool:
        return any(thread.is_alive() for thread in self._threads)

    def ask_to_stop(self) -> None:
        with self._lock:
            self._closed.set()
            for child in self._children.values():
                child.terminate()

    def close(self) -> None:
        self.ask_to_stop()
        for thread in self._threads:
            thread.join()

    def _keep(self, target: str, device: int) -> None:
        arguments = ["worker", "--target", target, "--device", str(device), "--supervised"]
        pause = 1.0
        while True:
            with self._lock:
                if self._closed.is_set():
                    return
                # In a session of its own, so that Ctrl-C reaches it once, through us.
                command = [sys.executable, "-P", "-m", "loomtune.service", *arguments]
                child = self._children[device] = subprocess.Popen(
                    command, stdin=subprocess.PIPE, start_new_session=True
                )
            started = time.monotonic()
            status = child.wait()
            assert child.stdin
            child.stdin.close()
            if status == _REFUSED or self._closed.is_set():
                self.was_refused |= status == _REFUSED
                return
            pause = 1.0 if time.monotonic() - started > _LONGEST_PAUSE else min(2 * pause, _LONGEST_PAUSE)
            log.warning("a worker ended, and will be started again", extra={"device": device, "exit_status": status})
            self._closed.wait(pause)


def supervise(target: str, devices: Iterable[int], stops: StopRequests) -> int:
    """Returns the exit status."""
    supervisor, passed_on = Supervisor(target, devices), 0
    while supervisor.is_running():
        if stops.count > passed_on:
            passed_on += 1
            supervisor.ask_to_stop()
        time.sleep(0.1)
    return _REFUSED if supervisor.was_refused else 0
