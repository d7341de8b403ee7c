"""Software pipelines: producer warps fill rings of shared buffers while the other threads consume them.

Each ring has, for every slot, an mbarrier that says "full" and one that says "empty". Their counts, bytes and phases
are all derived here from what the producer and the consumers do.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from loomtune.compiler.errors import RefusalError
from loomtune.compiler.ir import (
    NOTHING,
    Allocate,
    Block,
    Buffer,
    Call,
    Const,
    Evaluate,
    Expr,
    For,
    If,
    Let,
    Seq,
    Stmt,
    Store,
    Var,
)
from loomtune.compiler.ir.build import address, cast, eq, lt
from loomtune.compiler.ir.dtypes import INDEX
from loomtune.compiler.ir.stmt import UNROLLED, perform, seq, statements, when
from loomtune.compiler.ir.traverse import Rewriter, map_children, walk
from loomtune.compiler.lower.barriers import BARRIER
from loomtune.compiler.lower.launch import Launch
from loomtune.compiler.lower.sites import touches
from loomtune.compiler.target import WARP, Target

_WARPGROUP = 128
_MOST_REGISTERS = 232


def ops_in(stmt: Stmt) -> set[str]:
    return {each.value.op for each in walk(stmt) if isinstance(each, Evaluate) and isinstance(each.value, Call)}


class Cursor:
    """Which slot of a pipelined loop's rings is next, and how often that has wrapped round, modulo 2."""

    def __init__(self, loop: For) -> None:
        match loop.annotations["pipeline"]:
            case [int(stages), int(warps)] if 1 <= stages <= 32 and 1 <= warps <= 8:
                self.stages, self.warps = stages, warps
            case _:
                raise RefusalError(f"loop {loop.var.name} needs 1 to 32 stages and 1 to 8 producer warps")
        self.slot = Var("slot", self.stages)
        self.state = Buffer("cursor", [2], "int32", "local")
        self.phase = self.state[1]

    def start(self) -> Stmt:
        return seq([Allocate(self.state), *(Store(self.state[n], Const(0, "int32")) for n in (0, 1))])

    def around(self, body: Iterable[Stmt]) -> Stmt:
        position = self.state[0]
        wrap = seq([Store(position, Const(0, "int32")), Store(self.phase, 1 - self.phase)])
        advance = If(eq(position, self.stages - 1), wrap, Store(position, position + 1))
        return seq([Let(self.slot, cast(position, INDEX)), *body, advance])


@dataclass(eq=False)
class Ring:
    """Buffers that are filled together and that the same statements consume."""

    cursor: Cursor
    buffers: list[Buffer] = field(default_factory=list)
    expected_bytes: int = 0
    # Whether blocks of the cluster fill each other's slots.
    is_multicast: bool = False

    def __post_init__(self) -> None:
        self.mbarriers = Buffer("ring", [2 * self.cursor.stages], "uint64", "shared")

    def full(self, slot: Expr | None = None) -> Expr:
        return address(self.mbarriers[(slot or self.cursor.slot) * 2])

    def empty(self, slot: Expr | None = None) -> Expr:
        return address(self.mbarriers[(slot or self.cursor.slot) * 2 + 1])

    def used_by(self, parts: Sequence[Stmt]) -> list[int]:
        return [n for n, part in enumerate(parts) if any(load.buffer in self.buffers for load, _ in touches(part))]


class Specialiser:
    """Splits one thread program into the producers' and the consumers'."""

    def __init__(self, launch: Launch, cursors: dict[Var, Cursor], rings: Sequence[Ring], target: Target) -> None:
        self._launch, self._cursors, self._rings, self._target = launch, cursors, rings, target
        self._producer = Var("producer", WARP * max(cursor.warps for cursor in cursors.values()))
        self.thread = Var("thread", launch.threads + self._producer.high + 1)
        if launch.threads % WARP or self.thread.high >= target.threads_per_block:
            raise RefusalError(f"a pipeline needs whole warps, and {self.thread.high + 1} threads must fit in a block")
        self.setup: list[Stmt] = []
        # Rings that threads fill, rather than the copy engine alone.
        self._by_threads: set[Ring] = set()

    def split(self, body: Stmt, resident_blocks: int) -> Stmt:
        launch, producer = self._launch, self._producer
        starts = [cursor.start() for cursor in self._cursors.values()]
        filling = Rewriter({launch.thread: producer}).stmt(seq([*starts, self._producing(body)]))
        if "copy_async" in ops_in(filling):
            filling = seq([filling, perform("copy_async_wait")])
        is_light = not any(isinstance(stmt, Block) and "is_box" not in stmt.annotations for stmt in walk(filling))
        fewer, more = self._share_registers(is_light, resident_blocks)
        roles = If(
            lt(self.thread, launch.threads),
            seq([Let(launch.thread, self.thread), more, *starts, self._consuming(body)]),
            seq(
                [
                    Let(producer, self.thread - launch.threads),
                    fewer,
                    when(lt(producer, 1), filling) if is_light else filling,
                ]
            ),
        )
        # A block must outlive the arrivals that its peers still owe it.
        linger = [perform("cluster_barrier")] if any(ring.is_multicast for ring in self._rings) else []
        return seq([*(Allocate(ring.mbarriers) for ring in self._rings), roles, *linger])

    def _share_registers(self, is_light: bool, resident_blocks: int) -> tuple[Stmt, Stmt]:
        """Producers hand the registers that they do not need to the consumers."""
        consumers, producers = self._launch.threads, self._producer.high + 1
        each = self._target.registers_per_processor // (resident_blocks * (consumers + producers)) // 8 * 8
        fewer = 24 if is_light else 56
        more = min((each * (consumers + producers) - fewer * producers) // consumers // 8 * 8, _MOST_REGISTERS + 8)
        if self._target.capability != 90 or consumers % _WARPGROUP or producers != _WARPGROUP or not 128 <= each < more:
            return NOTHING, NOTHING
        return perform("set_registers", fewer, 0), perform("set_registers", more, 1)

    def _roles(self, loop: For) -> tuple[list[tuple[Ring, list[int], list[int]]], tuple[Stmt, ...]]:
        """Each ring with the positions of the statements that fill it and of those that use it."""
        parts, found = statements(loop.body), []
        for ring in self._rings:
            if ring.cursor is self._cursors.get(loop.var):
                users = ring.used_by(parts)
                found.append((ring, users[: len(ring.buffers)], users[len(ring.buffers) :]))
        return found, parts

    def _producing(self, stmt: Stmt) -> Stmt:
        if isinstance(stmt, Seq):
            return seq(map(self._producing, stmt.stmts))
        if not isinstance(stmt, For):
            return NOTHING
        roles, parts = self._roles(stmt)
        fills = [self._fill(ring, seq(parts[n] for n in fillers)) for ring, fillers, _ in roles]
        if (body := seq([*fills, self._producing(stmt.body)])) is NOTHING:
            return NOTHING
        if self._launch.thread in stmt.extent.variables:
            raise RefusalError(f"loop {stmt.var.name} holds a pipeline, so all threads must run it equally often")
        return For(stmt.var, roles[0][0].cursor.around([body]) if roles else body)

    def _fill(self, ring: Ring, copies: Stmt) -> Stmt:
        ops, producers = ops_in(copies), self._producer.high + 1
        stores = [each for each in walk(copies) if isinstance(each, Store) and each.target.buffer in ring.buffers]
        before = (
            [when(lt(self._launch.thread, 1), perform("mbarrier_expect", ring.full(), ring.expected_bytes))]
            if ring.expected_bytes
            else []
        )
        after = [perform("copy_async_arrive", ring.full())] if "copy_async" in ops else []
        if stores or "copy" in ops:
            after.append(perform("mbarrier_arrive", ring.full()))
        slot = Var("slot", ring.cursor.stages)
        releases = self._launch.threads // WARP * (self._launch.cluster if ring.is_multicast else 1)
        counts = [(ring.full(slot), len(before) + producers * len(after)), (ring.empty(slot), releases)]
        self.setup.append(For(slot, seq(perform("mbarrier_init", *each) for each in counts), UNROLLED))
        if after:
            self._by_threads.add(ring)
        return seq([perform("mbarrier_wait", ring.empty(), 1 - ring.cursor.phase), *before, copies, *after])

    def _release(self, ring: Ring, slot: Expr) -> Stmt:
        lane = self._launch.thread % WARP
        if ring.is_multicast:
            arrive = when(lt(lane, self._launch.cluster), perform("mbarrier_arrive_peer", ring.empty(slot), lane))
        else:
            arrive = when(lt(lane, 1), perform("mbarrier_arrive", ring.empty(slot)))
        return seq([perform("warp_barrier"), arrive])

    def _consuming(self, stmt: Stmt) -> Stmt:
        if stmt is BARRIER:
            return perform("barrier_among", self._launch.threads)
        if not isinstance(stmt, For) or not (found := self._roles(stmt))[0]:
            return stmt if isinstance(stmt, Block) else map_children(stmt, self._consuming)
        roles, parts = found
        cursor = roles[0][0].cursor
        fillers = {n for _, positions, _ in roles for n in positions}
        work = {
            n: self._consuming(part)
            for n, part in enumerate(parts)
            if n not in fillers and not isinstance(part, Allocate)
        }
        kept = [part for part in parts if isinstance(part, Allocate)]
        if (
            len(roles) == 1
            and cursor.stages > 1
            and all(isinstance(part, Block) and part.annotations.get("may_overlap") for part in work.values())
        ):
            return self._overlapped(stmt, roles[0][0], kept, list(work.values()))
        for ring, _, users in roles:
            work[users[0]] = seq([self._acquire(ring, work[users[0]]), work[users[0]]])
            work[users[-1]] = seq([work[users[-1]], self._release(ring, cursor.slot)])
        return For(stmt.var, cursor.around([*kept, *work.values()]))

    def _acquire(self, ring: Ring, user: Stmt) -> Stmt:
        wait = perform("mbarrier_wait", ring.full(), ring.cursor.phase)
        return seq([wait, perform("fence_async")]) if ring in self._by_threads and "wgmma" in ops_in(user) else wait

    def _overlapped(self, loop: For, ring: Ring, kept: Sequence[Stmt], products: Sequence[Stmt]) -> Stmt:
        """Leaves one iteration's products running while the next are issued, so a slot is released an iteration late."""
        steps = [statements(each.body) for each in products if isinstance(each, Block)]
        issue = [step for each in steps for step in each[:-2]]
        cursor = ring.cursor
        late = when(lt(0, loop.var), self._release(ring, (cursor.slot + (cursor.stages - 1)) % cursor.stages))
        body = cursor.around([*kept, self._acquire(ring, seq(issue)), *issue, perform("wgmma_wait", len(steps)), late])
        last = Var("slot", cursor.stages)
        release = seq(
            [Let(last, cast((cursor.state[0] + (cursor.stages - 1)) % cursor.stages, INDEX)), self._release(ring, last)]
        )
        drain = [perform("wgmma_wait", 0), *(each[-1] for each in steps), when(lt(0, loop.extent), release)]
        return seq([For(loop.var, body), *drain])
