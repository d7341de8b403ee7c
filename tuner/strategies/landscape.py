"""A space as geometry: which options are near each other."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from loomtune.tuner.records import Choice
from loomtune.tuner.space import Option

# One option's position for each part.
Point = tuple[int, ...]
Floats = NDArray[np.float64]

# Options of different rules are this many steps apart.
FAR = 30.0


def with_option(point: Point, part: int, option: int) -> Point:
    return (*point[:part], option, *point[part + 1 :])


def _scale(value: float) -> float:
    return math.copysign(math.log2(1 + abs(value)), value)


class Part:
    """A step is from one value of a knob to the next that its rule uses."""

    def __init__(self, options: Sequence[Option]) -> None:
        self.options = options
        self.rule_names = list(dict.fromkeys(option.rule for option in options))
        self.rules = np.array([self.rule_names.index(option.rule) for option in options])
        self.estimates = np.array([max(option.estimate, 1e-3) for option in options])
        self._knobs = {option.rule: sorted(option.knobs) for option in options}
        width = max(1, *map(len, self._knobs.values()))
        self.values = np.zeros((len(options), width))
        self.ranks = np.zeros((len(options), width), np.float32)
        for number, rule in enumerate(self.rule_names):
            members = np.flatnonzero(self.rules == number).tolist()
            for column, knob in enumerate(self._knobs[rule]):
                values = [options[member].knobs.get(knob, 0) for member in members]
                levels, self.ranks[members, column] = np.unique(values, return_inverse=True)
                self.values[members, column] = np.array([*map(_scale, levels)])[self.ranks[members, column].astype(int)]
        self._neighbours: dict[int, list[int]] = {}

    def __len__(self) -> int:
        return len(self.options)

    def distances(self, option: int) -> Floats:
        steps = np.abs(self.ranks - self.ranks[option]).sum(axis=1, dtype=np.float64)
        return np.where(self.rules == self.rules[option], steps, FAR)

    def neighbours(self, option: int) -> list[int]:
        """For each knob and direction, the nearest option that way, and for each other rule, its most similar option.

        Knobs that can only change together thus do.
        """
        if option not in self._neighbours:
            distances, is_kin = self.distances(option), self.rules == self.rules[option]
            found = []
            for column, rank in zip(self.ranks.T, self.ranks[option], strict=True):
                for side in (np.flatnonzero(is_kin & (column > rank)), np.flatnonzero(is_kin & (column < rank))):
                    found += [int(side[distances[side].argmin()])] if side.size else []
            rule, knobs, _ = self.options[option]
            found += [self._most_like(other, knobs) for other in self.rule_names if other != rule]
            self._neighbours[option] = list(dict.fromkeys(found))
        return self._neighbours[option]

    def closest(self, choice: Choice) -> int | None:
        """The option most like a choice made in another space, or None if its rule is not here."""
        return self._most_like(choice["rule"], choice["knobs"]) if choice["rule"] in self._knobs else None

    def _most_like(self, rule: str, knobs: Mapping[str, int]) -> int:
        gaps = np.where(self.rules == self.rule_names.index(rule), 0.0, np.inf)
        for column, knob in enumerate(self._knobs[rule]):
            gaps += np.abs(self.values[:, column] - _scale(knobs[knob])) if knob in knobs else 0
        return int(gaps.argmin())

    def starts(self) -> Iterator[int]:
        """Every option: each rule's favourite first, then those with good estimates that are unlike any before."""
        cost = np.log(self.estimates)
        nearest = np.full(len(self), FAR)
        favourites = sorted(np.unique(self.rules, return_index=True)[1], reverse=True)
        for _ in range(len(self)):
            # An option one step from an earlier start must promise 30% more than one far from all of them.
            option = int(favourites.pop() if favourites else (cost + 0.6 * 0.5**nearest).argmin())
            yield option
            cost[option] = np.inf
            nearest = np.minimum(nearest, self.distances(option))


class Landscape:
    def __init__(self, parts: Sequence[Sequence[Option]]) -> None:
        self.parts = [Part(options) for options in parts]
        self.size = math.prod(map(len, self.parts))

    def options(self, point: Point) -> list[Option]:
        return [part.options[option] for part, option in zip(self.parts, point, strict=True)]

    def candidate(self, point: Point) -> list[Choice]:
        return [{"rule": option.rule, "knobs": dict(option.knobs)} for option in self.options(point)]

    def estimate(self, point: Point) -> float:
        return float(sum(part.estimates[option] for part, option in zip(self.parts, point, strict=True))) or 1.0

    def neighbours(self, point: Point) -> list[Point]:
        return [
            with_option(point, number, option)
            for number, part in enumerate(self.parts)
            for option in part.neighbours(point[number])
        ]

    def closest(self, candidate: Sequence[Choice]) -> Point | None:
        if len(candidate) != len(self.parts):
            return None
        found = [part.closest(choice) for part, choice in zip(self.parts, candidate, strict=True)]
        return None if found and all(option is None for option in found) else tuple(option or 0 for option in found)

    def find(self, candidate: Sequence[Choice]) -> Point | None:
        point = self.closest(candidate)
        return point if point is not None and self.candidate(point) == list(candidate) else None
