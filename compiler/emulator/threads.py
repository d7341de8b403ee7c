"""Threads, the groups that they synchronise in, and the steps from which intrinsics' models are built."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from loomtune.compiler.emulator.memory import Memory, Pointer, reachable
from loomtune.compiler.emulator.ordering import NO_RELEASE, Agent, Release, Stamp, Transfer, join, union
from loomtune.compiler.emulator.report import EmulationError, Problem
from loomtune.compiler.ir import Buffer, Call

if TYPE_CHECKING:
    from loomtune.compiler.emulator.launch import Launch

_Result = TypeVar("_Result")
# A model that may suspend its thread. Call it with `yield from`.
Steps = Generator[None, None, _Result]


class Site:
    """One place in a kernel where an intrinsic is called."""

    __slots__ = ("call", "number")

    def __init__(self, call: Call, number: int) -> None:
        self.call = call
        self.number = number

    def __str__(self) -> str:
        return f"{self.call.op} #{self.number}"


class Group:
    """Threads that take part in collective operations together. `state` is for models to keep things in."""

    __slots__ = ("arrived", "name", "period", "result", "site", "state", "threads")

    def __init__(self, name: str, threads: Sequence[Thread] = ()) -> None:
        self.name = name
        self.threads = list(threads)
        self.arrived: list[Thread] = []
        self.site: Site | None = None
        self.result: Any = None
        self.period = 0
        self.state: dict[object, Any] = {}


class Cluster(Group):
    __slots__ = ("blocks",)

    blocks: list[Block]


class Block(Group):
    """`memories` has the global buffers and this block's shared ones."""

    __slots__ = ("cluster", "index", "memories", "pe", "running", "spans", "visitors")

    def __init__(self, index: int, pe: int, cluster: Cluster, memories: dict[Buffer, Memory]) -> None:
        super().__init__("block")
        self.index = index
        self.pe = pe
        self.cluster = cluster
        self.memories = memories
        self.running = 0
        self.spans: dict[range, Group] = {}
        # Accesses to its shared memory by transfers and other blocks, which must be over before it ends.
        self.visitors: set[Stamp] = set()

    def span(self, first: int, count: int) -> Group:
        """The group of `count` consecutive threads, or of those among them that exist."""
        members = range(first, first + count)
        if (group := self.spans.get(members)) is None:
            group = self.spans[members] = Group(f"group of {count}", self.threads[first : first + count])
        return group


class Thread(Agent):
    __slots__ = ("block", "index", "launch", "observed", "offer", "released", "site", "state", "steps", "warp")

    # The intrinsic being run.
    site: Site
    steps: Iterator[None]
    offer: Any

    def __init__(self, launch: Launch, block: Block, warp: Group, index: int) -> None:
        self.launch = launch
        self.block = block
        self.warp = warp
        self.index = index
        self.known = launch.start
        self.stamp = Stamp(self, 0, warp, 0, block, 0)
        # What its next atomic publishes, and what its next fence acquires.
        self.released = self.observed = NO_RELEASE
        self.state: dict[object, Any] = {}

    def __str__(self) -> str:
        if self.launch.is_sequential:
            return "the main thread"
        pe = f" on PE {self.block.pe}" if len(self.launch.pes) > 1 else ""
        return f"thread {self.index} of block {self.block.index}{pe}"

    def aligned_group(self, size: int) -> Group:
        """This thread's warpgroup, for a size of 128."""
        return self.block.span(self.index - self.index % size, size)

    def pause(self) -> Steps[None]:
        """Lets other threads go first."""
        self.launch.ready.append(self)
        yield

    def wait(self, condition: Callable[[], object], what: str | Callable[[], str]) -> Steps[None]:
        """Suspends the thread until the condition holds. This orders no memory."""
        while not condition():
            self.launch.waiting.append((self, condition, what))
            yield

    def gather(
        self, group: Group, offer: Any, finish: Callable[[list[Any]], _Result], anywhere: bool = False
    ) -> Steps[_Result]:
        """Waits for the whole group, calls one thread's `finish` on all their offers, and gives each thread its result.

        All must arrive at the same place in the kernel, unless `anywhere` is set. This orders no memory.
        """
        arrived = group.arrived
        if not arrived:
            group.site = self.site
        elif group.site is not self.site and not (anywhere and group.site and group.site.call is self.site.call):
            raise EmulationError(Problem.DIVERGENCE, f"{self} is at {self.site} while {arrived[0]} is at {group.site}")
        self.offer = offer
        if len(arrived) + 1 < len(group.threads):
            arrived.append(self)
            yield
        else:
            group.arrived = []
            group.result = finish([thread.offer for thread in group.threads])
            self.launch.ready += arrived
        result: _Result = group.result
        return result

    def barrier(self, group: Group, anywhere: bool = False) -> Steps[None]:
        """Waits for the whole group, and orders what its threads did before with what they do after."""
        return self.gather(group, None, lambda _: synchronise(group), anywhere)

    def transfer(self, name: str, queue: object = None, batch: int = 0) -> Transfer:
        """An asynchronous operation that starts after everything this thread has done."""
        return Transfer(name, self, self.release(), queue, batch)

    def fence(self) -> None:
        self.acquire(self.observed)
        self.observed = NO_RELEASE
        self.released = self.release()

    def atomic(self, pointer: Pointer, change: Callable[[Any], Any]) -> Steps[Any]:
        """A relaxed read-modify-write. Gives the old value."""
        memory, index = reachable(pointer)
        yield from self.pause()
        old, published = memory.update(self, index, change, self.released)
        self.observed |= published
        self.launch.changes += old != memory.array.item(index)
        return old

    def peer(self, rank: int) -> Block:
        """A block of the cluster. Whoever accesses its shared memory adds their stamp to its visitors."""
        blocks = self.block.cluster.blocks
        if not 0 <= rank < len(blocks):
            raise EmulationError(Problem.OUT_OF_BOUNDS, f"there is no rank {rank} in a cluster of {len(blocks)}")
        if not (block := blocks[rank]).running:
            raise EmulationError(Problem.RACE, f"{self} reaches into block {block.index}, which has ended")
        return block

    def parallel(self, name: str, extent: int) -> Iterator[int]:
        """The iterations of a CPU's parallel loop in a random order, each unordered with the others."""
        block = self.block
        synchronise(block)
        for iteration in self.launch.random.sample(range(extent), extent) if extent > 0 else ():
            self.stamp = Stamp(f"iteration {iteration} of {name}", 0, None, 0, block, block.period)
            yield iteration
        synchronise(block)


def synchronise(group: Group) -> None:
    """Orders everything that the group's threads have done before everything that they will do."""
    threads = group.threads
    first = threads[0]
    if group is first.warp or group is first.block:
        timelines = [group]
    else:
        whole_blocks = len(threads) > len(first.block.threads)
        timelines = list({thread.block if whole_blocks else thread.warp for thread in threads})
        assert sum(len(timeline.threads) for timeline in timelines) == len(threads), "a barrier takes whole warps"
    for timeline in timelines:
        timeline.period += 1
    known = join([*(thread.known for thread in threads), {timeline: timeline.period for timeline in timelines}])
    # A fence on one side of a barrier serves an atomic on the other, whichever threads they belong to.
    released = union([thread.released for thread in threads])
    observed = union([thread.observed for thread in threads])
    for thread in threads:
        warp, block = thread.warp, thread.block
        thread.known, thread.released, thread.observed = known, released, observed
        thread.stamp = Stamp(thread, thread.stamp.period, warp, warp.period, block, block.period)


def release_all(threads: Sequence[Thread]) -> Release:
    """For a transfer that a group starts together."""
    return union([thread.release() for thread in threads])
