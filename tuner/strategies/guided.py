"""The default strategy: diverse starts in the order of the rules' estimates, then descent from the best few."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

import numpy as np

from loomtune.tuner.strategies.base import Strategy
from loomtune.tuner.strategies.landscape import Floats, Point, with_option

_HINTS_TRIED, _DESCENTS = 6, 3
# A point is worth descending from while it is within this factor of the best; more, if it has another rule.
_CONTENDER, _RIVAL = 1.1, 1.4
# Hints are borne out while nothing beats them by more than this, or once the best is this near their par.
_BORNE_OUT, _ON_PAR = 1.015, 1.04
# The Gaussian process: how many results it holds, the steps over which results stay alike, and their noise.
_REMEMBERED, _REACH, _NOISE = 96, 5.0, 0.01
# How far a failure, or a hopeless result, is taken to be from the best.
_WORST = 2.0


class Guided(Strategy):
    """Between descents, idle builders try what a Gaussian process over the estimates' errors finds most promising."""

    def prepare(self) -> None:
        parts = self.landscape.parts
        self._hinted = list(dict.fromkeys(hint.point for hint in self.hints))[:_HINTS_TRIED]
        self._par = min((hint.par for hint in self.hints[:_HINTS_TRIED] if hint.par), default=0.0)
        self._is_warm = bool(self._par)
        wanted = 1 if self._is_warm else min(max(self.width, 6), 16)
        total = self.landscape.estimate((0,) * len(parts))
        starts = []
        for part in parts:
            # A part that takes little of the time gets few starts.
            count = max(round(wanted * part.estimates[0] / total), 1) + len(part.rule_names) - self._is_warm
            starts.append(list(itertools.islice(part.starts(), count)))
        self._starts = starts
        self._distances: dict[tuple[int, int], Floats] = {}
        self._forecast: list[Floats] = []
        self._forecast_of = (0, (0,) * len(parts))

    @property
    def _hints_hold(self) -> bool:
        """Whether a near workload foretold the result. Its winner may lose here only because the tiles fall badly."""
        if not self._is_warm or not self.ranking:
            return False
        best = self.ranking[0][0]
        hinted = min(filter(None, map(self.results.get, self._hinted)), default=math.inf)
        return hinted <= _BORNE_OUT * best or best <= _ON_PAR * self._par

    @property
    def patience(self) -> int:
        return super().patience // (3 if self._hints_hold else 1)

    @property
    def _first_wave(self) -> int:
        """A warm search may well need no more than this: the hints, the best estimate and a few more."""
        return max(super().patience // 3, len(self._hinted) + 1)

    @property
    def room(self) -> float:
        is_waiting = self._is_warm and len(self.results) < self._first_wave
        return self._first_wave - len(self.taken) if is_waiting else math.inf

    @property
    def has_converged(self) -> bool:
        if self._hints_hold:
            return len(self.results) >= self._first_wave and all(point in self.results for point in self._hinted)
        if self.since_gain < self.patience:
            return False
        is_minimum = all(point in self.results for point in self.landscape.neighbours(self.ranking[0][1]))
        return is_minimum or self.since_gain >= 1.5 * self.patience

    def suggestions(self) -> Iterator[Point]:
        yield from self._hinted
        yield (0,) * len(self._starts)
        best = self.ranking[0][1] if self.ranking else (0,) * len(self._starts)
        for turn in range(max(map(len, self._starts), default=0)):
            # Until something works, any part may be the one that fails, so all change together.
            if not self.ranking:
                yield tuple(starts[min(turn, len(starts) - 1)] for starts in self._starts)
            else:
                moves = [(part, starts[turn]) for part, starts in enumerate(self._starts) if turn < len(starts)]
                yield from (with_option(best, *move) for move in moves if not self._has_tried(*move))
        if not self.ranking:
            if self._is_warm:
                yield from sorted(self.landscape.neighbours(self._hinted[0]), key=self.landscape.estimate)
            for turn in range(max(map(len, self.landscape.parts), default=0)):
                yield tuple(min(turn, len(part) - 1) for part in self.landscape.parts)
            return
        contenders = [point for latency, point in self.ranking[:_DESCENTS] if latency < _CONTENDER * self.ranking[0][0]]
        # Parts take their time independently, so what helped another point may help the best.
        yield from (with_option(best, *move) for point in contenders for move in enumerate(point))
        if len(self.taken) % 4 == 0:
            yield from sorted(
                (step for point in self._rivals() for step in self.landscape.neighbours(point)), key=self._promise
            )
        if len(self.taken) % 2:
            for point in contenders:
                yield from sorted(self.landscape.neighbours(point), key=self._promise)
        ranked = [(float(forecast[option]), part, int(option)) for part, forecast in enumerate(self._forecasts())
                  for option in forecast.argsort()[: len(self.taken) + 1]]  # fmt: skip
        yield from (with_option(best, part, option) for _, part, option in sorted(ranked))

    def _rivals(self) -> list[Point]:
        """The best point of each other choice of rules, if it is near enough that a poor start may be to blame."""
        leaders: dict[tuple[str, ...], Point] = {}
        for latency, point in self.ranking[:_REMEMBERED]:
            if latency < _RIVAL * self.ranking[0][0]:
                leaders.setdefault(tuple(option.rule for option in self.landscape.options(point)), point)
        return list(leaders.values())[1:]

    def _has_tried(self, part: int, option: int) -> bool:
        return any(point[part] == option for point in self.taken)

    def _promise(self, point: Point) -> float:
        return float(sum(forecast[option] for forecast, option in zip(self._forecasts(), point, strict=True)))

    def _distances_from(self, part: int, option: int) -> Floats:
        if (part, option) not in self._distances:
            if len(self._distances) > 4 * _REMEMBERED * len(self._starts):
                self._distances.clear()
            self._distances[part, option] = self.landscape.parts[part].distances(option)
        return self._distances[part, option]

    def _forecasts(self) -> list[Floats]:
        """For each part and option, an optimistic log latency of the best point with that option put in."""
        fastest, best = self.ranking[0]
        age = len(self.results) - self._forecast_of[0]
        if self._forecast and best == self._forecast_of[1] and age <= len(self.results) // 24:
            return self._forecast
        points = [point for _, point in self.ranking[: _REMEMBERED // 2]]
        points = list(dict.fromkeys([*points, *reversed(self.results)]))[:_REMEMBERED]
        worst = max(min(self.ranking[-1][0], _WORST * fastest), 1.2 * fastest)
        latencies = np.log([min(self.results[point] or worst, worst) for point in points])
        estimates = np.log([self.landscape.estimate(point) for point in points])
        # The estimates are trusted as far as they have been borne out.
        spread = estimates - estimates.mean()
        trust = min(max((spread @ latencies + 0.05) / (spread @ spread + 0.1), 0.2), 1.0)
        errors = latencies - trust * estimates
        columns = np.array(points).T
        distances = [
            np.array([self._distances_from(part, int(o)) for o in column]) for part, column in enumerate(columns)
        ]
        between = sum(each[:, column] for each, column in zip(distances, columns, strict=True))
        inverse = np.linalg.inv(np.exp(-between / _REACH) + _NOISE * np.eye(len(points)))
        weights, scale = inverse @ (errors - errors.mean()), max(float(errors.std()), 0.02)
        from_best = sum(each[:, option] for each, option in zip(distances, best, strict=True))
        self._forecast, self._forecast_of = [], (len(self.results), best)
        for part, each, option in zip(self.landscape.parts, distances, best, strict=True):
            likeness = np.exp(-(each + (from_best - each[:, option])[:, None]) / _REACH)
            # Not `@`: BLAS would start threads, and wait for cores that the builders are using.
            doubt = np.sqrt(np.maximum(1 - (np.einsum("ij,jk->ik", inverse, likeness) * likeness).sum(axis=0), 0))
            totals = np.maximum(self.landscape.estimate(best) - part.estimates[option] + part.estimates, 1e-3)
            mean = trust * np.log(totals) + errors.mean() + np.einsum("j,jk->k", weights, likeness)
            self._forecast.append(mean - scale * doubt - math.log(fastest))
        return self._forecast
