"""Compares the search strategies on recorded spaces, with no device.

    python bench/board.py BOARD ROWS --direct --strategy exhaustive --peers none --out spaces
    python bench/strategies.py BOARD spaces

Each start shuffles the order in which results come back and adds timing noise. Candidates that were not recorded
are left out of the space.
"""

from __future__ import annotations

import argparse
import json
import random
import statistics
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from loomtune.compiler.script import parse, select_function
from loomtune.compiler.target import Target
from loomtune.tuner.records import key_of
from loomtune.tuner.rules import search_space
from loomtune.tuner.space import Option
from loomtune.tuner.strategies import STRATEGIES, Landscape

_CHECKPOINTS = (16, 32, 64, 128)
_NOISE = 0.004
Recorded = tuple[Landscape, list[float | None]]


def _lines(path: Path) -> list[Any]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def recorded_spaces(board: Path, folder: Path) -> Iterator[tuple[str, Recorded]]:
    """Each space as one part, with today's estimates."""
    latencies: dict[str, dict[str, float | None]] = defaultdict(dict)
    for trial in _lines(folder / "trials.jsonl"):
        latencies[trial["row"]][key_of(trial["candidate"])] = trial["latency_us"]
    for result in _lines(folder / "results.jsonl"):
        if "latency_us" not in result:
            continue
        function, known = (
            select_function(parse((board / f"{result['row']}.py").read_bytes()), None),
            latencies[result["row"]],
        )

        def key(option: Option) -> str:
            return key_of([{"rule": option.rule, "knobs": dict(option.knobs)}])

        options = [
            option for option in search_space(function, Target(**result["machine"])).parts[0] if key(option) in known
        ]
        if any(known[key(option)] for option in options):
            yield result["row"], (Landscape([options]), [known[key(option)] for option in options])


def simulate(name: str, space: Recorded, seed: int, width: int) -> list[float]:
    """The slowdown against the space's best at each checkpoint and at convergence, then the trials to converge."""
    landscape, latencies = space
    strategy, chance = STRATEGIES[name](landscape, seed, width), random.Random(seed)
    optimum = min(filter(None, latencies))
    out, slowdowns, converged = [], [], None
    while len(slowdowns) < _CHECKPOINTS[-1]:
        out += filter(None, (strategy.propose() for _ in range(width - len(out))))
        if not out:
            break
        # Builds end roughly in the order in which they began.
        point = out.pop(chance.randrange(min(len(out), 4)))
        latency = latencies[point[0]]
        strategy.observe(point, latency and latency * chance.gauss(1, _NOISE))
        finalists = [latencies[point[0]] or 0 for _, point in strategy.ranking[:4]]
        slowdowns.append(min(finalists, default=10 * optimum) / optimum)
        if converged is None and strategy.ranking and strategy.has_converged:
            converged = len(slowdowns)
    converged = converged or len(slowdowns)
    return [*(slowdowns[min(count, len(slowdowns)) - 1] for count in (*_CHECKPOINTS, converged)), converged]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("board", type=Path)
    parser.add_argument("recording", type=Path, help="the --out folder of board.py")
    parser.add_argument("--starts", type=int, default=20)
    parser.add_argument("--width", type=int, default=15, help="candidates built at once")
    parser.add_argument("--strategies", nargs="*", default=list(STRATEGIES))
    options = parser.parse_args()
    spaces = dict(recorded_spaces(options.board, options.recording))
    print(", ".join(f"{row} ({space[0].size} candidates)" for row, space in spaces.items()))
    print("\nThe best found over the space's best, as a geometric mean.\n")
    print(
        f"| Strategy | {' | '.join(f'{n} trials' for n in _CHECKPOINTS)} | When it stops | Trials by then | Within 3% |"
    )
    print("|---|" + "--:|" * (len(_CHECKPOINTS) + 3))
    for name in options.strategies:
        runs = [
            simulate(name, space, seed, options.width) for space in spaces.values() for seed in range(options.starts)
        ]
        *slowdowns, trials = map(statistics.geometric_mean, zip(*runs, strict=True))
        near = statistics.mean(run[-2] <= 1.03 for run in runs)
        print(f"| {name} | {' | '.join(f'{each:.3f}' for each in slowdowns)} | {trials:.0f} | {near:.0%} |", flush=True)


if __name__ == "__main__":
    main()
