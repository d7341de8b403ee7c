"""Models of mbarriers, and of the small asynchronous stores that complete on them."""

from __future__ import annotations

from typing import Any

from loomtune.compiler.emulator.memory import Pointer, check_aligned, reachable
from loomtune.compiler.emulator.models import model
from loomtune.compiler.emulator.ordering import NO_RELEASE, Release, Transfer
from loomtune.compiler.emulator.report import EmulationError, Problem, require
from loomtune.compiler.emulator.threads import Block, Steps, Thread

_LARGEST_COUNT = 2**20 - 1


class MBarrier:
    """Also a timeline: period 0 is its initialisation, and period n + 1 holds the transfers of phase n."""

    def __init__(self, thread: Thread, pointer: Pointer, arrivals: int) -> None:
        self.memory, self.index = reachable(pointer, "shared")
        self.memory.write(thread, self.index, 0)
        self.written = thread.stamp
        self.block = thread.block
        self.arrivals = self.missing = arrivals
        self.bytes = self.phase = 0
        self.pending = self.completed = NO_RELEASE

    def __str__(self) -> str:
        return f"{self.memory.buffer.name}[{self.index}] of block {self.block.index}"

    def count(self, release: Release, arrivals: int = 0, expected_bytes: int = 0) -> None:
        self.pending |= release
        self.missing -= arrivals
        self.bytes += expected_bytes
        if self.missing < 0:
            raise EmulationError(
                Problem.RACE, f"{self} gets more than its {self.arrivals} arrivals while it expects {self.bytes} bytes"
            )
        require(abs(self.bytes) <= _LARGEST_COUNT, f"{self} cannot count {abs(self.bytes)} bytes")
        if not self.missing and not self.bytes:
            self.phase += 1
            self.missing, self.completed = self.arrivals, self.pending

    def transfer(self, thread: Thread, name: str) -> Transfer:
        """One that is over when the current phase is. Its block must not end before then."""
        transfer = thread.transfer(name, self, self.phase + 1)
        self.block.visitors.add(transfer.stamp)
        return transfer


def mbarrier_at(thread: Thread, pointer: Pointer, block: Block | None = None) -> MBarrier:
    memory, index = reachable(pointer, "shared")
    block = block or thread.block
    found: MBarrier | None = block.state.get((memory.buffer, index))
    if found is None or found not in thread.known:
        raise EmulationError(
            Problem.RACE, f"{thread} uses {memory.buffer.name}[{index}] of block {block.index}, maybe before its init"
        )
    require(found.memory.writers[index] is found.written, f"the mbarrier {found} has been overwritten")
    return found


@model("mbarrier_init")
def _init(thread: Thread, pointer: Pointer, arrivals: int) -> None:
    require(pointer[0].width == 8 and 0 < arrivals <= _LARGEST_COUNT, "an mbarrier is 8 bytes and needs an arrival")
    mbarrier = thread.block.state[pointer[0].buffer, pointer[1]] = MBarrier(thread, pointer, arrivals)
    thread.acquire(Release({mbarrier: 1}))


@model("fence_mbarriers")
def _fence_mbarriers(thread: Thread) -> None:
    thread.state["mbarriers"] = Release({each: 1 for each in thread.known if isinstance(each, MBarrier)})


@model("mbarrier_arrive")
@model("mbarrier_expect")
def _arrive(thread: Thread, pointer: Pointer, expected_bytes: int = 0) -> Steps[None]:
    yield from thread.pause()
    mbarrier_at(thread, pointer).count(thread.release(), 1, expected_bytes)


@model("mbarrier_arrive_peer")
def _arrive_peer(thread: Thread, pointer: Pointer, rank: int) -> Steps[None]:
    yield from thread.pause()
    block = thread.peer(rank)
    block.visitors.add(thread.stamp)
    mbarrier_at(thread, pointer, block).count(thread.release(), 1)


@model("mbarrier_wait")
def _wait(thread: Thread, pointer: Pointer, parity: int) -> Steps[None]:
    mbarrier = mbarrier_at(thread, pointer)
    require(parity in (0, 1), f"a parity is 0 or 1, not {parity}")

    def what() -> str:
        lacks = f"{mbarrier.missing} arrivals and {mbarrier.bytes} bytes"
        return f"phase {mbarrier.phase} of {mbarrier}, which lacks {lacks}"

    yield from thread.wait(lambda: mbarrier.phase % 2 != parity, what)
    thread.acquire(mbarrier.completed)


@model("peer_send")
def _peer_send(thread: Thread, pointer: Pointer, rank: int, value: Any, counter: Pointer) -> Steps[None]:
    memory, index = reachable(pointer, "shared")
    require(memory.width in (4, 8), f"peer_send moves 4 or 8 bytes, not {memory.width}")
    yield from thread.pause()
    mbarrier = mbarrier_at(thread, counter, thread.peer(rank))
    transfer = mbarrier.transfer(thread, "peer_send")
    mbarrier.block.memories[memory.buffer].write(transfer, index, value)
    mbarrier.count(transfer.release(), expected_bytes=-memory.width)


@model("copy_async", reads=(1,))
def _copy_async(thread: Thread, to: Pointer, source: Pointer, count: int, condition: bool) -> None:
    (target, start), (origin, first) = reachable(to, "shared"), reachable(source, "global")
    size = count * target.width
    require(
        size in (4, 8, 16) and target.buffer.dtype == origin.buffer.dtype, "copy_async moves 4, 8 or 16 bytes as is"
    )
    check_aligned(to, size)
    queue, batch, _ = thread.state.get("copies") or (object(), 0, None)
    transfer = thread.transfer("copy_async", queue, batch)
    if condition:
        check_aligned(source, size)
    target.write_many(transfer, start, origin.read_many(transfer, first, count) if condition else [0] * count)
    thread.state["copies"] = queue, batch + 1, transfer.release()


def _copies(thread: Thread) -> Release:
    release: Release = thread.state["copies"][2] if "copies" in thread.state else NO_RELEASE
    return release


@model("copy_async_wait")
def _copy_async_wait(thread: Thread) -> None:
    thread.acquire(_copies(thread))


@model("copy_async_arrive")
def _copy_async_arrive(thread: Thread, pointer: Pointer) -> Steps[None]:
    yield from thread.pause()
    mbarrier_at(thread, pointer).count(_copies(thread), 1)
