"""What runs in the device's child process. The parent calls these functions, one at a time."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

from loomtune.compiler.errors import RefusalError
from loomtune.tuner import devices
from loomtune.tuner.build import Built
from loomtune.tuner.checking.checker import Case, Checker, Loaded, WrongResultError
from loomtune.tuner.checking.helpers import Pattern
from loomtune.tuner.checking.setup import HelperName, Setup
from loomtune.tuner.checking.timing import Timer
from loomtune.tuner.children import deadline
from loomtune.tuner.devices.base import Device
from loomtune.tuner.records import OK, REFUSED, WRONG, DeviceInfo
from loomtune.tuner.runtime.cuda import CudaError

# A launch has hung once it has taken this long, and this many times the best kernel's or the reference's time.
_HANG_SECONDS, _FIRST_HANG_SECONDS, _HANG_FACTOR = 1.0, 5.0, 50
# A card's launches do not wait for a busy host or for a shader compiler, so its hangs show sooner.
_CARD_PATIENCE = 0.3
# A kernel that is this slow, and this many times the best, is checked and timed by its first launch alone.
_SLOW_SECONDS, _HOPELESS = 0.002, 4
# A screen this many times the best is not followed by a longer timing.
_OUT_OF_THE_RUNNING = 1.15
_FINAL_ROUNDS, _MOST_EXTRA_CASES = 3, 6


class Measurement(NamedTuple):
    status: str
    reason: str = ""
    latency_us: float | None = None


class _Station:
    device: Device
    checker: Checker | None = None
    timer: Timer
    extra_case: Case | None = None

    def __init__(self) -> None:
        # Never unloaded, which on the CPU also keeps OpenMP's runtime in place under its threads.
        self.helpers: dict[HelperName, Any] = {}


_station = _Station()


def open_device(kind: str, ordinal: int) -> DeviceInfo:
    _station.device = devices.open_device(kind, ordinal)
    return _station.device.info


def end() -> None:
    checker, _station.checker, _station.extra_case = _station.checker, None, None
    if checker is not None:
        vars(_station).pop("timer", None)
        _station.device.synchronize()
        checker.close()


def begin(setup: Setup, helpers: Mapping[HelperName, Built]) -> None:
    end()
    for name in helpers.keys() - _station.helpers.keys():
        _station.helpers[name] = _station.device.load(helpers[name])
    _station.checker = Checker(_station.device, _station.helpers, setup)
    try:
        _station.checker.open()
        _station.timer = Timer(_station.checker)
    except MemoryError as error:
        end()
        raise RefusalError(f"checking this function needs more memory: {error}", code="too_large") from None


def _checker() -> Checker:
    assert _station.checker is not None
    return _station.checker


def _patience(best_us: float | None) -> float:
    share = _CARD_PATIENCE if _station.device.info.target.kind == "cuda" else 1
    if best_us is None:
        return share * max(_FIRST_HANG_SECONDS, _HANG_FACTOR * _checker().oracle_seconds)
    return max(share * _HANG_SECONDS, _HANG_FACTOR * best_us / 1e6)


def _judged(attempt: Callable[[], float | None]) -> Measurement:
    try:
        return Measurement(OK, "", attempt())
    except WrongResultError as error:
        return Measurement(WRONG, str(error))
    except (RefusalError, MemoryError, CudaError) as error:
        # This raises in its turn if the failure has spoilt the context.
        _station.device.synchronize()
        return Measurement(REFUSED, f"the device cannot run it: {error}")


def _timed(timing: Callable[[Loaded, float], float], loaded: Loaded, duration: float) -> float:
    with deadline(_FIRST_HANG_SECONDS + _HANG_FACTOR * duration):
        return timing(loaded, duration)


def measure(built: Built, best_us: float | None) -> Measurement:
    """Checks a kernel on every input set, and times it as closely as its chance of winning deserves."""
    checker, timer, patience = _checker(), _station.timer, _patience(best_us)

    def attempt() -> float:
        with ExitStack() as stack:
            stack.callback(checker.unload, loaded := checker.load(built))
            durations: list[float] = []
            for case in checker.cases:
                durations.append(checker.check(loaded, case, patience))
                # The first launch may also pay for loading the code, so one slow launch proves less than two.
                slowest_useful = max(_SLOW_SECONDS, _HOPELESS * best_us / 1e6) if best_us else float("inf")
                if min(durations) > slowest_useful * (1 if durations[1:] else 10):
                    return min(durations) * 1e6
            duration = min(durations)
            if best_us and not timer.is_cheap(duration):
                latency = _timed(timer.screen, loaded, duration)
                if latency > _OUT_OF_THE_RUNNING * best_us:
                    return latency
            return _timed(timer.brief, loaded, duration)

    return _judged(attempt)


def _extra_case(number: int) -> Case:
    """Fresh inputs: mostly spikes, since each such set tests only the places where they fall."""
    checker = _checker()
    pattern = Pattern.SPIKES if Pattern.SPIKES in checker.setup.patterns else Pattern.NORMAL
    _station.extra_case = _station.extra_case or checker.new_case(pattern)
    return checker.answer(_station.extra_case, 100 + number, number)


def confirm(builts: Sequence[Built], must_repeat: bool, seconds: float) -> list[Measurement]:
    """Checks finalists on more inputs, then times them in turn. Each half repeats only within half of `seconds`."""
    checker, timer, patience = _checker(), _station.timer, _patience(None)
    results = [Measurement(OK) for _ in builts]
    loaded: dict[int, Loaded] = {}
    durations: list[list[float]] = [[] for _ in builts]
    latencies: list[list[float]] = [[] for _ in builts]

    def for_each(step: Callable[[int], None]) -> None:
        for position, result in enumerate(results):
            if result.status == OK:
                results[position] = _judged(lambda: step(position))  # noqa: B023

    def check(case: Case) -> None:
        for_each(lambda each: durations[each].append(checker.check(loaded[each], case, patience)))

    halfway = time.perf_counter() + seconds / 2
    try:
        for_each(lambda each: loaded.update({each: checker.load(builts[each])}))
        for case in checker.cases:
            check(case)
        if must_repeat:
            for_each(lambda each: checker.check_repeats(loaded[each], timer.copies[0], patience))
        for number in range(1, _MOST_EXTRA_CASES + 1):
            if number == 1 or time.perf_counter() + checker.oracle_seconds < halfway:
                check(_extra_case(number))
        end_time = time.perf_counter() + seconds / 2
        for number in range(_FINAL_ROUNDS):
            if number == 0 or time.perf_counter() < end_time:
                for_each(lambda each: latencies[each].append(_timed(timer.full, loaded[each], min(durations[each]))))
    finally:
        for each in loaded.values():
            checker.unload(each)
    return [
        Measurement(OK, "", statistics.median(timings)) if result.status == OK else result
        for result, timings in zip(results, latencies, strict=True)
    ]


def contents_after(built: Built, name: str) -> list[int]:
    """What one launch leaves in a parameter."""
    checker = _checker()
    position = [operand.name for operand in checker.operands].index(name)
    with ExitStack() as stack:
        stack.callback(checker.unload, loaded := checker.load(built))
        checker.check(loaded, checker.cases[0], _patience(None))
        return list(map(int, checker.read(checker.work[position], checker.operands[position]).flat))
