"""The interface between a search and a strategy. A strategy sees points and latencies, never a device."""

from __future__ import annotations

import bisect
import itertools
import math
import random
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from loomtune.tuner.strategies.landscape import Landscape, Point

# A gain smaller than this may be noise, and does not keep a search going.
_REAL_GAIN = 0.99


class Hint(NamedTuple):
    """How a point like this one did on a similar workload."""

    point: Point
    # Its latency over that workload's best.
    slowdown: float
    # The latency here that would be as near the limit as that workload's winner. Zero if it is too unlike this one.
    par: float = 0.0


class Strategy(ABC):
    """Several points may be out at once, and their results come back in any order.

    `width` is how many are out at once. `hints` come most promising first.
    """

    def __init__(self, landscape: Landscape, seed: int = 0, width: int = 1, hints: Sequence[Hint] = ()) -> None:
        self.landscape, self.width, self.hints = landscape, width, hints
        self.random = random.Random(seed)
        self.taken: set[Point] = set()
        # None for a failure.
        self.results: dict[Point, float | None] = {}
        # The points that worked, fastest first.
        self.ranking: list[tuple[float, Point]] = []
        self.since_gain = 0
        self._latest_gain = float("inf")
        self._in_order = itertools.product(*(range(len(part)) for part in landscape.parts))
        self.prepare()

    def prepare(self) -> None:  # noqa: B027
        """For a subclass's own state."""

    @abstractmethod
    def suggestions(self) -> Iterable[Point]:
        """Points in the order wanted now. Those already taken are skipped."""

    def propose(self) -> Point | None:
        """A point not taken before, or None when there is none. A strategy orders the space but rules nothing out."""
        for point in itertools.chain(self.suggestions(), itertools.islice(self.at_random(), 100), self._in_order):
            if point not in self.taken:
                self.taken.add(point)
                return point
        return None

    def observe(self, point: Point, latency: float | None, is_new: bool = True) -> None:
        """`is_new` is false for a point that turned out to be the same kernel as an earlier one."""
        self.taken.add(point)
        self.results[point] = latency
        if latency is not None:
            bisect.insort(self.ranking, (latency, point))
            self.since_gain += is_new
            if latency < self._latest_gain * _REAL_GAIN:
                self._latest_gain, self.since_gain = latency, 0

    @property
    def patience(self) -> int:
        """Enough trials for a few generations, each of which can learn from the one before."""
        return min(max(5 * self.width // 2, 12), 40)

    @property
    def room(self) -> float:
        """How many more points are worth proposing before those that are out come back."""
        return math.inf

    @property
    def has_converged(self) -> bool:
        """Whether a search with no budget should stop."""
        return self.since_gain >= 2 * self.patience

    def at_random(self) -> Iterator[Point]:
        while True:
            yield tuple(self.random.randrange(len(part)) for part in self.landscape.parts)
