"""Models of NVSHMEM. Every global buffer is symmetric, and a transfer is in flight until a `quiet` or its signal."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from loomtune.compiler.emulator.handwritten import await_word
from loomtune.compiler.emulator.memory import Memory, Pointer, numpy_type, reachable
from loomtune.compiler.emulator.models import model
from loomtune.compiler.emulator.ordering import NO_RELEASE, Agent, Release, Stamp, Transfer, union
from loomtune.compiler.emulator.report import EmulationError, Problem
from loomtune.compiler.emulator.threads import Steps, Thread, release_all
from loomtune.compiler.errors import RefusalError
from loomtune.compiler.ir.intrinsics import SIGNAL_COMPARISONS, SIGNAL_OPERATIONS


class _Issued(NamedTuple):
    callers: list[Stamp]
    # Where a put goes; None for a get.
    destination: int | None
    completion: Release


def _issued(thread: Thread) -> list[_Issued]:
    issued: list[_Issued] = thread.launch.state.setdefault(("transfers", thread.block.pe), [])
    return issued


def _earlier(thread: Thread) -> list[_Issued]:
    """The transfers of this PE that the thread knows to have been started."""
    return [each for each in _issued(thread) if any(caller.precedes(thread) for caller in each.callers)]


def _remote(thread: Thread, pointer: Pointer, pe: int) -> tuple[Memory, int]:
    memory, index = reachable(pointer, "global")
    if not 0 <= pe < len(thread.launch.pes):
        raise RefusalError(f"there is no PE {pe} among {len(thread.launch.pes)}")
    return thread.launch.pes[pe][memory.buffer], index


def _fenced(thread: Thread, pe: int) -> Release:
    release: Release = thread.state.get(("fenced", pe), NO_RELEASE)
    return release


def _start(threads: Sequence[Thread], name: str, destination: int | None) -> Transfer:
    callers = [thread.stamp for thread in threads]
    after = release_all(threads)
    if destination is not None:
        after |= union(_fenced(thread, destination) for thread in threads)
    transfer = Transfer(name, threads[0], after)
    _issued(threads[0]).append(_Issued(callers, destination, transfer.release()))
    return transfer


def _move(transfer: Transfer, to: Pointer, source: Pointer, count: int) -> None:
    def raw(pointer: Pointer, elements: int) -> bytes:
        memory, index = pointer
        return np.array(memory.read_many(transfer, index, elements), numpy_type(memory.buffer.dtype)).tobytes()

    data = raw(source, -(-count // source[0].width))[:count]
    whole, rest = divmod(count, to[0].width)
    if rest:
        data += raw((to[0], to[1] + whole), 1)[rest:]
    to[0].write_many(transfer, to[1], np.frombuffer(data, numpy_type(to[0].buffer.dtype)).tolist())


def _signal(thread: Thread, agent: Agent, carried: Release, word: Pointer, value: int, operation: int, pe: int) -> None:
    memory, index = _remote(thread, word, pe)
    adds = SIGNAL_OPERATIONS[operation] == "add"
    memory.update(agent, index, lambda old: (value + old * adds) % 2**64, carried)
    thread.launch.changes += 1


def _get(threads: Sequence[Thread], to: Pointer, source: Pointer, count: int, pe: int) -> None:
    _move(_start(threads, "get", None), to, _remote(threads[0], source, pe), count)


def _put(threads: Sequence[Thread], to: Pointer, source: Pointer, count: int, *rest: Any) -> None:
    """`rest` is the PE, after the signal's address, value and operation if there is one."""
    transfer = _start(threads, "put", rest[-1])
    _move(transfer, _remote(threads[0], to, rest[-1]), source, count)
    if len(rest) > 1:
        _signal(threads[0], transfer, transfer.release(), *rest)


def _by_thread(action: Callable[..., None], thread: Thread, *operands: Any) -> Steps[None]:
    yield from thread.pause()
    action([thread], *operands)


def _by_group(action: Callable[..., None], form: str, thread: Thread, *operands: Any) -> Steps[None]:
    group = thread.warp if form == "warp" else thread.block

    def finish(offers: list[Any]) -> None:
        for other, offer in zip(group.threads, offers, strict=True):
            if offer != operands:
                raise EmulationError(Problem.DIVERGENCE, f"{thread} and {other} give {thread.site} different arguments")
        action(group.threads, *operands)

    yield from thread.gather(group, operands, finish)


for _name, _action in (("get", _get), ("put", _put), ("put_signal", _put)):
    model(f"nvshmem_{_name}", reads=(1,))(partial(_by_thread, _action))
    for _form in ("warp", "block"):
        model(f"nvshmem_{_name}_{_form}", reads=(1,))(partial(_by_group, _action, _form))


@model("nvshmem_my_pe")
def _my_pe(thread: Thread) -> int:
    return thread.block.pe


@model("nvshmem_n_pes")
def _n_pes(thread: Thread) -> int:
    return len(thread.launch.pes)


@model("nvshmem_quiet")
def _quiet(thread: Thread) -> None:
    thread.acquire(union(each.completion for each in _earlier(thread)))
    thread.fence()


@model("nvshmem_fence")
def _fence(thread: Thread) -> None:
    earlier = _earlier(thread)
    for pe in {each.destination for each in earlier}:
        thread.state["fenced", pe] = union(each.completion for each in earlier if each.destination == pe)
    thread.fence()


@model("nvshmem_signal")
def _signal_op(thread: Thread, word: Pointer, value: int, operation: int, pe: int) -> Steps[None]:
    yield from thread.pause()
    _signal(thread, thread, thread.released | _fenced(thread, pe), word, value, operation, pe)


@model("nvshmem_wait_until")
def _wait_until(thread: Thread, word: Pointer, comparison: int, bound: int) -> Steps[None]:
    def passes(value: int) -> Steps[Any]:
        yield from ()
        return getattr(operator, SIGNAL_COMPARISONS[comparison])(value, bound)

    yield from await_word(thread, word, passes)


@model("nvshmem_barrier_all")
def _barrier_all(thread: Thread) -> Steps[None]:
    """One thread calls it for its whole PE."""
    state, count = thread.launch.state, len(thread.launch.pes)
    # Each PE's number of calls, and the stamp with which it left the last one.
    number, left = state.get(key := ("barrier", thread.block.pe), (0, thread.stamp))
    if left is None or not left.precedes(thread):
        raise EmulationError(Problem.MISUSE, "two threads of one PE may call barrier_all at once")
    state[key] = number, None
    _quiet(thread)
    arrivals = state.setdefault(("arrivals", number), [])
    arrivals.append(thread.release())
    yield from thread.wait(lambda: len(arrivals) == count, "every PE to call barrier_all")
    thread.acquire(union(arrivals))
    state[key] = number + 1, thread.stamp
