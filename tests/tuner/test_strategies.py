import itertools
import math
import random

import pytest

from loomtune.tuner.space import Option
from loomtune.tuner.strategies import STRATEGIES, Hint, Landscape


def bowl(knobs):
    return 1 + sum(0.1 * math.log2(knobs[name] / best) ** 2 for name, best in {"a": 4, "b": 32, "c": 2}.items())


def part(sides=7):
    """Estimates point the wrong way in one knob, and favour the slower rule."""
    grid = [
        dict(zip("abc", values, strict=True)) for values in itertools.product([2**n for n in range(sides)], repeat=3)
    ]
    rules = {"slow": 1.0, "fast": 1.2}
    options = [Option(rule, k, scale * bowl({**k, "b": k["b"] * 8})) for rule, scale in rules.items() for k in grid]
    return sorted(options, key=lambda option: option.estimate)


def latency(options):
    if any(option.knobs["a"] == 2 for option in options):
        return None
    return sum(bowl(option.knobs) * (1.5 if option.rule == "slow" else 1) for option in options)


def search(name, landscape, most, hints=(), width=4):
    strategy, out, shuffler = STRATEGIES[name](landscape, 0, width, hints), [], random.Random(0)
    while len(strategy.results) < most and not (strategy.ranking and strategy.has_converged and most < math.inf):
        out += filter(None, (strategy.propose() for _ in range(min(width - len(out), strategy.room))))
        if not out:
            break
        point = out.pop(shuffler.randrange(len(out)))
        assert point not in strategy.results
        strategy.observe(point, latency(landscape.options(point)))
    return strategy


@pytest.mark.parametrize("name", STRATEGIES)
def test_every_strategy_reaches_every_point_once(name):
    landscape = Landscape([part(3)])
    assert len(search(name, landscape, math.inf).results) == landscape.size


@pytest.mark.parametrize("parts", [1, 3])
def test_the_default_finds_the_optimum_and_stops(parts):
    strategy = search("default", Landscape([part()] * parts), 1000)
    assert strategy.ranking[0][0] == parts
    assert len(strategy.results) < 80 * parts


def test_hints_shorten_the_search():
    landscape = Landscape([part()])
    cold = search("default", landscape, 1000)
    warm = search("default", landscape, 1000, [Hint(point, time, par=0.5) for time, point in cold.ranking[:3]])
    assert warm.ranking[0] == cold.ranking[0]
    assert len(warm.results) <= len(cold.results) / 3


@pytest.mark.parametrize(("par", "is_short"), [(1.0, True), (0.8, False)])
def test_beaten_hints_shorten_the_search_only_if_their_par_is_met(par, is_short):
    options = [option._replace(estimate=latency([option]) or 9) for option in part()]
    landscape = Landscape([sorted(options, key=lambda option: option.estimate)])
    warm = search("default", landscape, 1000, [Hint((100 + place,), 1, par) for place in range(3)])
    assert warm.ranking[0][0] == 1
    assert (len(warm.results) <= len(search("default", landscape, 1000).results) / 3) == is_short


@pytest.mark.parametrize("par", [0, 1])
def test_misleading_hints_do_not_cut_the_search_short(par):
    landscape = Landscape([part()])
    hints = [Hint((len(landscape.parts[0]) - 1 - place,), 1, par) for place in range(6)]
    assert search("default", landscape, 1000, hints).ranking[0][0] == 1


def test_choices_from_another_space_map_to_the_nearest_option():
    landscape = Landscape([part()])
    choice = {"rule": "fast", "knobs": {"a": 5, "b": 1000, "c": 1}}
    assert landscape.candidate(landscape.closest([choice]))[0]["knobs"] == {"a": 4, "b": 64, "c": 1}
    assert landscape.find([choice]) is None
    assert landscape.closest([{"rule": "gone", "knobs": {}}]) is None
