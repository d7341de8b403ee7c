"""Strategies that use no model."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from loomtune.tuner.strategies.base import Strategy
from loomtune.tuner.strategies.landscape import Point

_POPULATION, _OFFSPRING_TRIED = 16, 50


class Exhaustive(Strategy):
    """Every point, the best estimates first."""

    def suggestions(self) -> Iterable[Point]:
        return self._in_order

    @property
    def has_converged(self) -> bool:
        return False


class Random(Strategy):
    def suggestions(self) -> Iterable[Point]:
        return ()


class Evolutionary(Strategy):
    """Children of two of the fastest points, mutated. The first generation is the hints, then random."""

    def suggestions(self) -> Iterator[Point]:
        yield from (hint.point for hint in self.hints[: _POPULATION // 2])
        if len(self.taken) >= _POPULATION and self.ranking:
            yield from (self._child() for _ in range(_OFFSPRING_TRIED))

    def _parent(self) -> Point:
        return min(self.random.choices(self.ranking[:_POPULATION], k=3))[1]

    def _child(self) -> Point:
        genes = zip(self.landscape.parts, self._parent(), self._parent(), strict=True)
        child = []
        for part, mother, father in genes:
            # The option nearest a mixture of the parents' knobs, since the mixture itself may not be in the space.
            one, other = part.options[mother], part.options[father]
            knobs = {
                name: self.random.choice((value, other.knobs.get(name, value))) for name, value in one.knobs.items()
            }
            child.append(part.closest({"rule": one.rule, "knobs": knobs}) or 0)
        point = tuple(child)
        while self.random.random() < 0.6 and (neighbours := self.landscape.neighbours(point)):
            point = self.random.choice(neighbours)
        return point


class CoordinateDescent(Strategy):
    """Steps along one knob at a time from the fastest point, then from the next fastest."""

    def suggestions(self) -> Iterator[Point]:
        yield from (hint.point for hint in self.hints[:1])
        yield (first := (0,) * len(self.landscape.parts))
        for point in [point for _, point in self.ranking[:_POPULATION]] or [first]:
            yield from self.landscape.neighbours(point)
