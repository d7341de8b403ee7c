"""The GPU rule for scans. Threads share a row that lies along memory, and each takes one that lies across it."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product as combinations
from math import ceil, log

from loomtune.compiler.ir import Axis, Block, Const, Store
from loomtune.compiler.ir.build import cast
from loomtune.compiler.ir.scans import Scan
from loomtune.compiler.ir.stmt import SPATIAL
from loomtune.compiler.schedule import BlockHandle, LoopHandle, Schedule
from loomtune.compiler.schedule.scans import RADIX
from loomtune.compiler.target import Target
from loomtune.tuner.rules.cost import ROUND_TRIP_US, Footprint, streaming_time
from loomtune.tuner.rules.groups import Group, Member
from loomtune.tuner.rules.pointwise import lanes_of
from loomtune.tuner.rules.rule import Knobs, Rule, ceil_div, launch, powers_of_two
from loomtune.tuner.rules.stages import Sizes, Stage, traffic

_LEVEL_US = 0.05
# Instructions: for each element beside its term's, and for each level of each thread.
_ELEMENT, _LEVEL = 5, 14
# A thread with a row to itself adds up the earlier parts alone.
_MOST_PARTS_ACROSS = 64


class ScanRule(Rule):
    name = "scan"

    def __init__(self, start: Schedule, which: int, scan: Scan, target: Target, sizes: Sizes) -> None:
        # A scan moves the data that an elementwise stage of its terms would.
        axes, output = tuple(Axis(var, SPATIAL, var) for var in (*scan.rows, scan.position)), scan.output.target
        self._stage = Stage(Block("", axes, Store(output, cast(scan.term, output.dtype))), ())
        member = Member(self._stage, scan.rows, [scan.position])
        super().__init__(start, Group([member], member), target, sizes)
        self._which, self._scan = which, scan
        self._rows, self._length = sizes.points(scan.rows), sizes.points([scan.position])
        self._runs_across = sizes.stride(output, scan.position) > 1
        self._lanes = 1 if self._runs_across else lanes_of(self._stage, target, sizes)

    def _shapes(self) -> Iterator[tuple[int, int, int]]:
        """Rows in a block, threads in a row, and items for each."""
        if self._runs_across:
            for count, items in combinations((32, 64, 128), (4, 8, 16, 32)):
                yield min(count, self._rows), 1, min(items, self._length)
            return
        for items in (self._lanes, 2 * self._lanes, 4 * self._lanes):
            for threads, total in combinations(powers_of_two(1, 2 * ceil_div(self._length, items) - 1), (128, 256)):
                if threads <= min(2 * total, self.target.threads_per_block):
                    yield min(max(total // threads, 1), self._rows), threads, items

    def options(self) -> Iterator[tuple[Knobs, float]]:
        for rows, threads, items in self._shapes():
            blocks, tiles = ceil_div(self._rows, rows), ceil_div(self._length, threads * items)
            most = min(tiles, _MOST_PARTS_ACROSS * threads) if isinstance(self._scan.position.extent, Const) else 1
            wanted = {min(max(self.target.processors * waves // blocks, 1), most) for waves in (0, 1, 2, 4, 8)}
            for parts, overlap in combinations({ceil_div(tiles, ceil_div(tiles, n)) for n in wanted}, self.overlaps):
                knobs = {"row_threads": rows, "threads": threads, "items": items, "parts": parts, "overlap": overlap}
                if (time := self._estimate(knobs)) < float("inf"):
                    yield knobs, time

    def _estimate(self, knobs: Knobs) -> float:
        threads, items, parts = knobs["threads"], knobs["items"], knobs["parts"]
        count, levels = threads * knobs["row_threads"], ceil(log(threads, RADIX))
        blocks, tiles = (
            ceil_div(self._rows, knobs["row_threads"]) * parts,
            ceil_div(self._length, parts * threads * items),
        )
        footprint = Footprint(count, 28 + 2 * items, 4 * count * (levels + 1))
        instructions = blocks * count * tiles * (items * (self._stage.work + _ELEMENT) + (levels + 1) * _LEVEL)
        moved, latency = traffic([self._stage], self.sizes), tiles * (ROUND_TRIP_US + levels * _LEVEL_US)
        time = streaming_time(self.target, footprint, blocks, moved, instructions, latency)
        if parts > 1:
            time += streaming_time(self.target, footprint, blocks, moved / 2, instructions / 2, latency)
        return time

    def apply(self, schedule: Schedule, knobs: Knobs) -> None:
        blocks = schedule.stream_scan(self._which, knobs["parts"], knobs["threads"], knobs["items"])
        grids = blocks[: 1 + (knobs["parts"] > 1)]
        if knobs["parts"] > 1:
            self._reduce(schedule, blocks.pop(0), knobs, self._lanes, knobs["items"] // self._lanes)
            self._reduce(schedule, blocks.pop(0), knobs, 1, 1)
        start, load, *_, store, _ = blocks
        for block in blocks:
            thread, *inner = schedule.get_loops(block)[len(self._scan.rows) + 1 + (block is not start) :]
            self._bind_thread(schedule, thread)
            for item in inner:
                if block in (load, store) and self._lanes > 1:
                    item, lane = schedule.split(item, [None, self._lanes])
                    schedule.vectorize(lane)
                schedule.unroll(item)
        for block in grids:
            *rows, part = schedule.get_loops(block)[: len(self._scan.rows) + 1]
            row = schedule.fuse(*rows) if rows else schedule.add_unit_loop(part)
            grid, row = schedule.split(row, [None, knobs["row_threads"]])
            launch(schedule, grid, knobs, "blockIdx.y")
            schedule.bind(part, "blockIdx.x")
            schedule.bind(row, "threadIdx.x" if self._runs_across else "threadIdx.y")

    def _bind_thread(self, schedule: Schedule, loop: LoopHandle) -> None:
        schedule.bind(loop, "threadIdx.y" if self._runs_across else "threadIdx.x")

    def _reduce(self, schedule: Schedule, block: BlockHandle, knobs: Knobs, lanes: int, unroll: int) -> None:
        trip, step, thread, lane = schedule.split(
            schedule.get_loops(block)[-1], [None, unroll, knobs["threads"], lanes]
        )
        schedule.reorder(thread, trip, step)
        self._bind_thread(schedule, thread)
        schedule.unroll(step)
        schedule.vectorize(lane)
