"""Long-lived child processes that call module-level functions, and are replaced when they die.

A child is a fresh interpreter, so starting one is safe from any thread. It exits when its parent goes away.
"""

from __future__ import annotations

import gc
import os
import pickle
import queue
import signal
import socket
import subprocess
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from typing import Any, TypeVar, cast

_Result = TypeVar("_Result")


class ChildDiedError(Exception):
    """The child ended without answering."""


class ChildTimeoutError(ChildDiedError):
    """The child ran past its time and was killed."""


class Child:
    """One process, started at the first call and again after a death. One thread calls it at a time."""

    def __init__(self, niceness: int = 0) -> None:
        self._niceness = niceness
        self._is_retired = False
        self._running: tuple[subprocess.Popen[bytes], Connection] | None = None

    @property
    def pid(self) -> int | None:
        return self._running[0].pid if self._running else None

    @property
    def is_alive(self) -> bool:
        return (running := self._running) is not None and running[0].poll() is None

    def _start(self) -> tuple[subprocess.Popen[bytes], Connection]:
        ours, theirs = socket.socketpair()
        # NumPy's idle threads would otherwise spin on cores that are timing kernels.
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "OPENBLAS_NUM_THREADS": "1"}
        command = [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"]
        with theirs:
            # In a group of its own, Ctrl-C does not reach the child, and killing it also ends its compiler.
            process = subprocess.Popen(
                [*command, str(theirs.fileno()), str(self._niceness)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=environment,
                process_group=0,
            )
        return process, Connection(ours.detach())

    def call(self, function: Callable[..., _Result], *args: Any, timeout: float | None = None) -> _Result:
        """Gives the function's result or raises its exception. Arguments and results are pickled."""
        if not self.is_alive:
            self.close()
        process, connection = self._running = self._running or self._start()
        if self._is_retired:
            self.kill()
        try:
            connection.send((function, args))
            answer = connection.recv() if connection.poll(timeout) else None
        except (EOFError, OSError):
            if (status := process.wait()) != -signal.SIGALRM:
                self.close()
                cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
                raise ChildDiedError(f"the process died: {cause}") from None
            answer = None
        except BaseException:
            # The answer still to come would be taken for the next call's.
            self.close()
            raise
        if answer is None:
            self.close()
            raise ChildTimeoutError("it did not finish in time")
        has_failed, value = answer
        if has_failed:
            raise value
        return cast(_Result, value)

    def _signal(self, number: int) -> None:
        if (running := self._running) is not None and running[0].poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(running[0].pid, number)

    def kill(self) -> None:
        """Safe from any thread: a call in progress raises ChildDiedError."""
        self._signal(signal.SIGKILL)

    def interrupt(self) -> None:
        """Safe from any thread: ends the programs that the child has started, but not the child."""
        self._signal(signal.SIGINT)

    def retire(self) -> None:
        """Like `kill`, and every later call raises too."""
        self._is_retired = True
        self.kill()

    def close(self) -> None:
        self.kill()
        if self._running is not None:
            (process, connection), self._running = self._running, None
            process.wait()
            connection.close()


class Pool:
    """Children for any number of threads to borrow. The one used last is lent first, since it is the warmest."""

    def __init__(self, size: int, niceness: int = 0) -> None:
        self.children = [Child(niceness) for _ in range(size)]
        self._idle: queue.LifoQueue[Child] = queue.LifoQueue()
        for child in self.children:
            self._idle.put(child)

    @contextmanager
    def borrow(self) -> Iterator[Child]:
        child = self._idle.get()
        try:
            yield child
        finally:
            self._idle.put(child)

    def call(self, function: Callable[..., _Result], *args: Any, timeout: float | None = None) -> _Result:
        with self.borrow() as child:
            return child.call(function, *args, timeout=timeout)

    def retire(self) -> None:
        for child in self.children:
            child.retire()

    def close(self) -> None:
        for child in self.children:
            child.close()


@contextmanager
def deadline(seconds: float) -> Iterator[None]:
    """In a child: ends the process if the body takes longer, even while it is stuck in native code."""
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def _portable(error: Exception) -> Exception:
    error.add_note("".join(traceback.format_tb(error.__traceback__)[-4:]))
    try:
        return cast(Exception, pickle.loads(pickle.dumps(error)))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")


def serve() -> None:
    connection = Connection(int(sys.argv[1]))
    os.nice(int(sys.argv[2]))
    # The IR makes many objects and few cycles.
    gc.set_threshold(20_000)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    # Not SIG_IGN, which the programs that it starts would inherit.
    signal.signal(signal.SIGINT, lambda *_: None)
    with suppress(EOFError, OSError):
        while True:
            request = connection.recv_bytes()
            try:
                function, args = pickle.loads(request)
                answer = pickle.dumps((False, function(*args)))
            except Exception as error:
                answer = pickle.dumps((True, _portable(error)))
            connection.send_bytes(answer)
    # Nothing here needs tidying, and a device in a failed state can hang the usual exit.
    os._exit(0)
