"""Primitives that draw numbers. The trace records each decision, so a replay draws nothing."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import TypeVar

from loomtune.compiler.errors import RefusalError
from loomtune.compiler.ir import Const
from loomtune.compiler.schedule.dependence import consumers_of
from loomtune.compiler.schedule.handles import BlockRef, LoopHandle, Sample
from loomtune.compiler.schedule.leaves import leaf_at
from loomtune.compiler.schedule.placement import IN_PLACE, INLINED, compute_at
from loomtune.compiler.schedule.state import State, primitive

_MOST_TILES = 16
_MOST_TILINGS = 200_000
_Decision = TypeVar("_Decision")


def _decided(
    sch: State,
    written: _Decision | None,
    choices: Callable[[], Sequence[_Decision]],
    weights: Sequence[float] | None = None,
) -> _Decision:
    if sch.decide is None and written is not None:
        return written
    if not (legal := choices()):
        raise RefusalError("there is nothing to choose from")
    return sch.decide(legal, written) if sch.decide else sch.random().choices(legal, weights)[0]


@primitive()
def sample_categorical(
    sch: State, candidates: Sequence[int], probs: Sequence[float], decision: int | None = None
) -> Sample:
    """One of the candidates. The decision is its position.

    Refuses lists of different lengths, and probabilities that are negative or all zero.
    """
    if len(candidates) != len(probs) or not all(0 <= chance < 1e30 for chance in probs):
        raise RefusalError("each candidate needs one probability, and none may be negative")
    possible = [place for place, chance in enumerate(probs) if chance > 0]
    chosen = _decided(sch, decision, lambda: possible, [probs[place] for place in possible])
    if not 0 <= chosen < len(candidates):
        raise RefusalError(f"the decision is a position among {len(candidates)} candidates, not {chosen}")
    sch.record(decision=chosen)
    return sch.sample(candidates[chosen])


@lru_cache(maxsize=64)
def _tilings(extent: int, count: int, innermost: int) -> list[tuple[int, ...]]:
    small = [each for each in range(1, min(math.isqrt(extent), 2**20) + 1) if extent % each == 0]
    divisors = sorted({*small, *(extent // each for each in small)})
    # Each entry is the part of the extent that is left, and then the inner factors.
    found: list[tuple[int, ...]] = [(extent,)]
    for level in range(count - 1):
        longer = []
        for rest, *inner in found:
            fitting = (each for each in divisors if rest % each == 0 and (level or innermost < 0 or each <= innermost))
            longer += [(rest // each, each, *inner) for each in fitting]
            if len(longer) > _MOST_TILINGS:
                break
        found = longer
    return found


def _tile(
    sch: State,
    loop: LoopHandle,
    n: int,
    decision: Sequence[int] | None,
    limit: int,
    keep: Callable[[Sequence[int]], bool],
) -> list[Sample]:
    if not 1 <= n <= _MOST_TILES:
        raise RefusalError(f"n must be from 1 to {_MOST_TILES}, not {n}")
    if decision is not None and len(decision) != n:
        raise RefusalError(f"the decision has {len(decision)} factors, not {n}")
    extent = sch.get(loop).extent
    if not isinstance(extent, Const) or extent.low < 1:
        # As in TVM, -1 stands for a factor that `split` works out.
        factors = [-1, *(decision[1:] if decision else [1] * (n - 1))]
    else:
        written = None if decision is None else tuple(decision)
        factors = list(_decided(sch, written, lambda: list(filter(keep, _tilings(extent.low, n, limit)))))
        rest = extent.low
        for place in range(n - 1, 0, -1):
            if factors[place] < 1:
                raise RefusalError(f"the factors of a decision must be positive, not {factors[place]}")
            # A decision made for another extent keeps the inner factors that still divide.
            factors[place] = rest if rest % factors[place] else factors[place]
            rest //= factors[place]
        factors[0] = rest
    sch.record(decision=factors)
    return [sch.sample(factor) for factor in factors]


@primitive()
def sample_perfect_tile(
    sch: State, loop: LoopHandle, n: int, max_innermost_factor: int = 16, decision: Sequence[int] | None = None
) -> list[Sample]:
    """`n` factors whose product is the loop's extent, for `split`. A limit of -1 means none."""
    return _tile(sch, loop, n, decision, max_innermost_factor, lambda _: True)


@primitive()
def sample_partitioned_tile(
    sch: State,
    loop: LoopHandle,
    n: int,
    partition_pos: int = 0,
    innerpart_factor: int = 1,
    decision: Sequence[int] | None = None,
) -> list[Sample]:
    """A perfect tiling in which `innerpart_factor` divides the product of the factors from `partition_pos` on."""
    if innerpart_factor < 1:
        raise RefusalError(f"innerpart_factor must be positive, not {innerpart_factor}")
    return _tile(sch, loop, n, decision, -1, lambda each: math.prod(each[partition_pos:]) % innerpart_factor == 0)


@primitive()
def sample_compute_location(sch: State, block: BlockRef, decision: int | None = None) -> LoopHandle:
    """A place for `compute_at`: a position among the first consumer's loops, -1 to stay, or -2 to inline."""
    producer = leaf_at(sch.find_block(block)[0])
    consumers = consumers_of(sch.function, producer)
    loops = consumers[0].variables if consumers else []

    def is_legal(place: int) -> bool:
        trial = sch.copy()
        try:
            compute_at(trial, block, location(trial, place))
        except RefusalError:
            return False
        return True

    def location(state: State, place: int) -> LoopHandle:
        return state.loop_handle([*loops, INLINED, IN_PLACE][place])

    chosen = _decided(sch, decision, lambda: list(filter(is_legal, range(-2, len(loops)))))
    if not -2 <= chosen < len(loops):
        raise RefusalError(f"the decision must be from -2 to {len(loops) - 1}, not {chosen}")
    sch.record(decision=chosen)
    return location(sch, chosen)
