"""Orders the space by gradient-boosted trees, trained on this search and on similar workloads."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from loomtune.tuner.strategies.base import Strategy
from loomtune.tuner.strategies.landscape import Floats, Point, with_option

_FIRST_SAMPLE, _RETRAIN_AFTER, _EXPLORE_EVERY = 12, 4, 8
_HINT_WEIGHT, _WORST = 0.3, 3.0
_TREES = 40
_SETTINGS = {
    "objective": "regression",
    "learning_rate": 0.2,
    "num_leaves": 8,
    "min_data_in_leaf": 2,
    "min_data_in_bin": 1,
    "num_threads": 1,
    "verbose": -1,
}


class Boosted(Strategy):
    def prepare(self) -> None:
        self._order: list[Point] = []
        self._trained_on = -_RETRAIN_AFTER
        starts = (itertools.cycle(itertools.islice(part.starts(), _FIRST_SAMPLE)) for part in self.landscape.parts)
        self._starts = list(itertools.islice(zip(*starts, strict=True), _FIRST_SAMPLE))

    def suggestions(self) -> Iterator[Point]:
        if len(self.hints) < _FIRST_SAMPLE:
            yield from (*(hint.point for hint in self.hints), *self._starts)
        if len(self.taken) % _EXPLORE_EVERY == _EXPLORE_EVERY - 1 or len(self.ranking) + len(self.hints) < 2:
            return
        if len(self.results) >= self._trained_on + max(_RETRAIN_AFTER, len(self.results) // 10):
            self._trained_on, self._order = len(self.results), self._ranked()
        yield from self._order

    def _features(self, points: Sequence[Point]) -> Floats:
        columns = zip(self.landscape.parts, np.array(points).T, strict=True)
        each = [(part.values[column], part.rules[column], np.log(part.estimates[column])) for part, column in columns]
        return np.column_stack([feature for features in each for feature in features])

    def _ranked(self) -> list[Point]:
        import lightgbm

        fastest, best = self.ranking[0] if self.ranking else (1.0, self.hints[0].point)
        own = [(point, (latency or math.inf) / fastest) for point, latency in self.results.items()]
        points, slowdowns = zip(*own, *self.hints, strict=True)
        weights = [1.0] * len(own) + [_HINT_WEIGHT] * len(self.hints)
        labels = np.log(np.minimum(slowdowns, _WORST))
        data = lightgbm.Dataset(self._features(points), labels, weight=weights, params=_SETTINGS)
        model = lightgbm.train(_SETTINGS, data, _TREES)
        parts = enumerate(self.landscape.parts)
        moves = [with_option(best, number, option) for number, part in parts for option in range(len(part))]
        forecast = np.asarray(model.predict(self._features(moves), num_threads=1))
        return [moves[position] for position in forecast.argsort(kind="stable")]
