"""A product, a softmax along its columns and a second product, as one kernel that never stores the scores."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import product as combinations

from loomtune.compiler.arith.image import is_size
from loomtune.compiler.errors import RefusalError
from loomtune.compiler.ir.dtypes import HALVES
from loomtune.compiler.schedule import BlockHandle, LoopHandle, Schedule
from loomtune.compiler.target import WARP, Target
from loomtune.tuner.rules.cost import LAUNCH_US, shared_bytes_each
from loomtune.tuner.rules.groups import Group
from loomtune.tuner.rules.operands import MBARRIER_BYTES, consumer_registers, deal_fragments, fill_tile
from loomtune.tuner.rules.rule import Knobs, Rule, ceil_div, launch
from loomtune.tuner.rules.stages import Sizes, is_fixed
from loomtune.tuner.rules.tensor_cores import WarpgroupRule, WarpRule


class AttentionRule(Rule):
    """Takes three groups: the scores, the softmax's chain of reductions, and the product that it weights."""

    name = "attention"

    def __init__(self, start: Schedule, groups: Sequence[Group], target: Target, sizes: Sizes) -> None:
        super().__init__(start, groups[-1], target, sizes)
        self._groups = groups
        kind = WarpgroupRule if target.capability == 90 else WarpRule
        self._scores, self._mix = (kind(start, group, target, sizes) for group in (groups[0], groups[-1]))
        self._warps = kind.team_warps

    @cached_property
    def applies(self) -> bool:
        scores, mix = self._scores, self._mix
        if (
            self.target.kind != "cuda"
            or self.target.capability < 80
            or not len(scores.products) == len(mix.products) == 1
        ):
            return False
        dtypes = {side.dtype for rule in (scores, mix) for side in rule.products[0][:2]}
        if not (
            dtypes <= set(HALVES)
            and is_fixed([*scores.products[0].depth, *mix.products[0].right])
            and max(scores.extents(0)[3], mix.extents(0)[2]) <= 256
        ):
            return False
        try:
            steps = self._stream(trial := self.start.copy(), 64, 64)[1]
        except RefusalError:
            return False
        self._is_causal = not is_size(trial.get(trial.get_loops(steps[-2])[2]).extent)
        return scores.extents(0)[:3] == [mix.extents(0)[n] for n in (0, 1, 3)] and any(self.options())

    def _padded(self, extent: int) -> int:
        return ceil_div(extent, 16) * 16 if extent < 48 else ceil_div(extent, 32) * 32

    def options(self) -> Iterator[tuple[Knobs, float]]:
        _, queries, keys, _ = self._scores.extents(0)
        counts, height = (1, 2, 3) if self._warps > 1 else (4, 8), 16 * self._warps
        is_boxed = self._mix.output.is_box and self._widths[1] == self._mix.extents(0)[2]
        choices = {
            "teams": [teams for teams in counts if teams == counts[0] or (teams - 1) * height < queries],
            "columns": [each for each in (32, 64, 96, 128, 160, 192, 256) if each < 2 * max(keys, 32)],
            "stages": (2, 3),
            "resident_blocks": (1, 2),
            "persist": (0, 1),
            "staged": (0, 1) if is_boxed else (0,),
            "turns": (1, 0) if self._warps > 1 else (0,),
            "overlap": self.overlaps,
        }
        for values in combinations(*choices.values()):
            knobs = dict(zip(choices, values, strict=True))
            if self._fits(knobs):
                yield knobs, self._estimate(knobs)

    @cached_property
    def _widths(self) -> tuple[int, int]:
        """Of a query and of a value, padded."""
        return self._padded(self._scores.extents(0)[3]), self._padded(self._mix.extents(0)[2])

    def _rows(self, knobs: Knobs) -> int:
        return knobs["teams"] * 16 * self._warps

    def _tiles(self, knobs: Knobs) -> int:
        batch, queries, _, _ = self._scores.extents(0)
        return batch * ceil_div(queries, self._rows(knobs))

    def _query_stages(self, knobs: Knobs) -> int:
        """How many tiles of queries fit beside everything else in shared memory."""
        (depth, width), rows = self._widths, self._rows(knobs)
        room = shared_bytes_each(self.target, knobs["resident_blocks"]) - MBARRIER_BYTES
        room -= 2 * knobs["stages"] * knobs["columns"] * (depth + width)
        room -= knobs["staged"] * rows * width * self._mix.output.size
        return min(room // (2 * rows * depth), 1 + knobs["persist"])

    def _fits(self, knobs: Knobs) -> bool:
        resident, columns, width = knobs["resident_blocks"], knobs["columns"], self._widths[1]
        registers = consumer_registers(self.target, knobs["teams"] * self._warps * WARP, resident, is_light=True)
        return (
            self._query_stages(knobs) > 0
            and (width + columns * 1.25) / 2 + 36 <= registers.working
            and max(width, columns) // 2 + 26 <= registers.at_launch
            and (not knobs["persist"] or self._tiles(knobs) > self.target.processors * resident)
            and (not knobs["turns"] or knobs["teams"] > 1)
            and (not knobs["staged"] or self._rows(knobs) <= self._scores.extents(0)[1])
        )

    def _estimate(self, knobs: Knobs) -> float:
        target, (depth, width), rows, columns = self.target, self._widths, self._rows(knobs), knobs["columns"]
        resident, keys = knobs["resident_blocks"], self._scores.extents(0)[2]
        tensor_us = 2 * rows * columns * (depth + width) / target.tensor_flops * target.processors * 1e6
        softmax_us = rows * (8 * columns + width + 300) / target.float32_flops * 2 * target.processors * 1e6
        hidden = min(tensor_us, softmax_us) * (1 - math.pow(rows // 64 * resident, -1.5 - knobs["turns"]))
        between = (2 - knobs["persist"] - knobs["staged"] / 3) / resident
        whole = ceil_div(keys, columns) * (tensor_us + softmax_us - hidden)
        # A causal mask skips half the steps, and blocks that are dealt their tiles in advance get uneven shares.
        each, uneven = (whole / 2, knobs["persist"] * whole / 4) if self._is_causal else (whole, 0.0)
        return LAUNCH_US + uneven + ceil_div(self._tiles(knobs), target.processors) * (each + between)

    def _stream(self, schedule: Schedule, rows: int, columns: int) -> tuple[list[BlockHandle], list[BlockHandle]]:
        """The blocks that fill the three operands' tiles, and the blocks of the streaming nest."""
        first, chain, second = self._groups
        for rule in (self._scores, self._mix):
            rule.inline_prologues(schedule)
        for member in (*first.members[1:], *chain.members):
            if not member.stage.is_reduction:
                schedule.compute_inline(member.stage.handle(schedule))
        depth, width = self._widths
        flips = [operand.depth_first for operand in self._scores.operands(0)]
        queries, keys, result = schedule.flatten_product(
            first.anchor.stage.handle(schedule), [rows, columns, depth], flips
        )
        schedule.compute_inline(result)
        mix = second.anchor.stage.handle(schedule)
        _, values, result = schedule.flatten_product(
            mix, [rows, width, columns], [False, self._mix.operands(0)[1].depth_first]
        )
        steps = schedule.stream_softmax(mix, rows, columns)
        return [queries, keys, values, result], steps

    def _teams(self, schedule: Schedule, rows: LoopHandle, knobs: Knobs) -> LoopHandle:
        team, rows = schedule.split(rows, [knobs["teams"], None])
        schedule.bind(team, "warpgroup" if self._warps > 1 else "warp")
        return rows

    def _longest_first(self, schedule: Schedule, tile: LoopHandle, rows: int) -> LoopHandle:
        """The last rows have the most work. They go first, in as many heads at once as keep their keys in L2."""
        product, (batch, queries, keys, _) = self._scores.products[0], self._scores.extents(0)
        if is_fixed([*product.batch, *product.left]):
            most = max(self.target.cache_bytes // 2 // (2 * keys * sum(self._widths)), 1)
            heads = max(count for count in range(1, min(batch, most) + 1) if batch % count == 0)
            group, head, band = schedule.split(tile, [None, heads, ceil_div(queries, rows)])
            schedule.reorder(band, head)
            tile = schedule.fuse(group, band, head)
        schedule.reverse(tile)
        return tile

    def apply(self, schedule: Schedule, knobs: Knobs) -> None:
        rows, instruction = self._rows(knobs), self._mix.name
        (*sources, result), steps = self._stream(schedule, rows, knobs["columns"])
        scores, mix = (group.anchor.stage.handle(schedule) for group in (self._groups[0], self.group))
        batch, band, step = schedule.get_loops(mix)[:3]
        schedule.compute_at(scores, step, preserve_unit_loops=True)
        for source, loop in zip(sources, (band, step, step), strict=True):
            schedule.set_scope(source, 0, "shared")
            schedule.compute_at(source, loop, preserve_unit_loops=True)
        for source, operand in zip(sources, (*self._scores.operands(0), self._mix.operands(0)[1]), strict=True):
            fill_tile(schedule, source, operand, None, self.target)
        for block in (scores, mix, steps[-4]):
            schedule.set_scope(block, 0, "local")
        for block in (scores, *steps):
            loops = schedule.get_loops(block)
            own = loops[-3:] if block in (scores, mix) else loops[3 if step in loops else 2 :]
            if block in (scores, mix):
                schedule.tensorize(self._teams(schedule, own[0], knobs), instruction)
            else:
                deal_fragments(schedule, self._teams(schedule, own[0], knobs), own[1] if own[1:] else None, self._warps)
        tile = schedule.fuse(batch, band)
        plan = {"rows": rows, "columns": self._widths[1], "band": 1, "cluster": 1, "swap": 0}
        plan |= {"teams": knobs["teams"], "side_teams": 1, "store_columns": knobs["staged"] * plan["columns"]}
        tile = schedule.merge(tile, *self._mix.epilogue(schedule, self._mix.outputs(schedule, [result], 0), plan))
        if self._is_causal:
            tile = self._longest_first(schedule, tile, rows)
        blocks = self.target.processors * knobs["resident_blocks"] if knobs["persist"] else 2**30
        tile, wave = schedule.persist(tile, blocks)
        launch(schedule, tile, knobs)
        schedule.pipeline(step := schedule.get_loops(mix)[2], knobs["stages"])
        if knobs["turns"]:
            schedule.annotate(step, "take_turns", 1)
        schedule.pipeline(wave, self._query_stages(knobs))
