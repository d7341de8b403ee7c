"""A product, a softmax along its columns and a second product, as one kernel that never stores the scores."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import product as combinations

from loomtune.compiler.errors import RefusalError
from loomtune.compiler.ir.dtypes import HALVES
from loomtune.compiler.schedule import BlockHandle, LoopHandle, Schedule
from loomtune.compiler.target import WARP, Target
from loomtune.tuner.rules.cost import LAUNCH_US, shared_bytes_each
from loomtune.tuner.rules.groups import Group
from loomtune.tuner.rules.operands import PRODUCER_WARPS, deal_fragments, fill_tile
from loomtune.tuner.rules.rule import Knobs, Rule, ceil_div, launch
from loomtune.tuner.rules.stages import Sizes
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
            and scores.is_static
            and mix.is_static
            and max(scores.extents(0)[3], mix.extents(0)[2]) <= 256
        ):
            return False
        try:
            self._stream(self.start.copy(), 64, 64)
        except RefusalError:
            return False
        return scores.extents(0)[:3] == [mix.extents(0)[n] for n in (0, 1, 3)] and any(self.options())

    def _padded(self, extent: int) -> int:
        return ceil_div(extent, 16) * 16 if extent < 48 else ceil_div(extent, 32) * 32

    def options(self) -> Iterator[tuple[Knobs, float]]:
        target = self.target
        batch, queries, keys, depth = self._scores.extents(0)
        depth, width, height = self._padded(depth), self._padded(self._mix.extents(0)[2]), 16 * self._warps
        counts = (1, 2, 3) if self._warps > 1 else (4, 8)
        for teams, columns, stages, resident, persist in combinations(
            counts, (32, 64, 96, 128, 160, 192, 256), (2, 3), (1, 2), (0, 1)
        ):
            rows, threads = teams * height, teams * self._warps * WARP
            for is_staged in (0, 1) if self._mix.output.is_box else (0,):
                shared = (
                    2 * (rows * depth + stages * columns * (depth + width))
                    + is_staged * rows * width * self._mix.output.size
                )
                spare = 24 if self._warps > 1 else 0
                budget = target.registers_per_processor // resident
                registers = (
                    (budget - spare * PRODUCER_WARPS * WARP) // threads
                    if spare
                    else budget // (threads + PRODUCER_WARPS * WARP)
                )
                tiles = batch * ceil_div(queries, rows)
                if shared + 256 > shared_bytes_each(target, resident) or (width + columns * 1.25) / 2 + 36 > min(
                    registers, 240
                ):
                    continue
                if (
                    columns >= 2 * max(keys, 32)
                    or (teams > counts[0] and rows - height >= queries)
                    or (persist and tiles <= target.processors * resident)
                ):
                    continue
                tensor_us = 2 * rows * columns * (depth + width) / target.tensor_flops * target.processors * 1e6
                softmax_us = rows * (8 * columns + width + 300) / target.float32_flops * 2 * target.processors * 1e6
                hidden = min(tensor_us, softmax_us) * (1 - 1 / (threads // 128 * resident) ** 1.5)
                each = (
                    ceil_div(keys, columns) * (tensor_us + softmax_us - hidden)
                    + (2 - persist - is_staged / 3) / resident
                )
                knobs = {
                    "teams": teams,
                    "columns": columns,
                    "stages": stages,
                    "resident_blocks": resident,
                    "persist": persist,
                }
                for turns in range(1 + (teams > 1 and self._warps > 1)):
                    yield (
                        {**knobs, "staged": is_staged, "turns": turns, "overlap": self.overlaps[0]},
                        LAUNCH_US + ceil_div(tiles, target.processors) * each,
                    )

    def _stream(self, schedule: Schedule, rows: int, columns: int) -> tuple[list[BlockHandle], list[BlockHandle]]:
        """The blocks that fill the three operands' tiles, and the blocks of the streaming nest."""
        first, chain, second = self._groups
        for rule in (self._scores, self._mix):
            rule.inline_prologues(schedule)
        for member in (*first.members[1:], *chain.members):
            if not member.stage.is_reduction:
                schedule.compute_inline(member.stage.handle(schedule))
        depth, width = self._padded(self._scores.extents(0)[3]), self._padded(self._mix.extents(0)[2])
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

    def apply(self, schedule: Schedule, knobs: Knobs) -> None:
        rows, instruction = knobs["teams"] * 16 * self._warps, self._mix.name
        (*sources, result), steps = self._stream(schedule, rows, knobs["columns"])
        scores, mix = (group.anchor.stage.handle(schedule) for group in (self._groups[0], self.group))
        batch, band, step = schedule.get_loops(mix)[:3]
        is_causal = bool(schedule.get(step).extent.variables)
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
        plan = {"rows": rows, "columns": self._padded(self._mix.extents(0)[2]), "band": 1, "cluster": 1, "swap": 0}
        plan |= {"teams": knobs["teams"], "side_teams": 1, "store_columns": knobs["staged"] * plan["columns"]}
        tile = schedule.merge(tile, *self._mix.epilogue(schedule, self._mix.outputs(schedule, [result], 0), plan))
        if is_causal:
            # The last rows have the most work, so they go first.
            batch, band = schedule.split(tile, [self._scores.extents(0)[0], None])
            schedule.reverse(band)
            tile = schedule.fuse(batch, band)
        blocks = self.target.processors * knobs["resident_blocks"] if knobs["persist"] else 2**30
        tile, wave = schedule.persist(tile, blocks)
        launch(schedule, tile, knobs)
        schedule.pipeline(step := schedule.get_loops(mix)[2], knobs["stages"])
        if knobs["turns"]:
            schedule.annotate(step, "take_turns", 1)
        schedule.pipeline(wave, 1)
