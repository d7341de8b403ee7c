"""Builds nested Python source, within the interpreter's limits on nesting."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from contextlib import contextmanager

# CPython compiles at most 20 nested loops and 100 levels of indentation in a function.
_DEEPEST = 16
_VARIABLE = re.compile(r"\bv\d+\b")


class Suite:
    """An indented run of lines. Lines can still be added to it while one nested inside is open; they go before it."""

    def __init__(self, depth: int) -> None:
        self.depth = depth
        self.lines: list[str] = []
        self.variables: set[str] = set()


class Source:
    def __init__(self) -> None:
        self.suites = [Suite(0)]
        # Generator functions that hold the suites which lay too deep.
        self.outlined: list[str] = []
        self._numbers = itertools.count()

    def variable(self, suite: Suite | None = None) -> str:
        name = f"v{next(self._numbers)}"
        (suite or self.suites[-1]).variables.add(name)
        return name

    def add(self, *lines: str) -> None:
        self.suites[-1].lines += lines

    def assign(self, value: str, suite: Suite | None = None) -> str:
        name = self.variable(suite)
        (suite or self.suites[-1]).lines.append(f"{name} = {value}")
        return name

    @contextmanager
    def nested(self, header: str, result: str | None = None, is_movable: bool = True) -> Iterator[Suite]:
        """`result` is the one variable from outside that the suite assigns. One that breaks or returns cannot move."""
        outer = self.suites[-1]
        is_outlined = is_movable and outer.depth >= _DEEPEST
        self.suites.append(suite := Suite(0 if is_outlined else outer.depth + 1))
        yield suite
        self.suites.pop()
        lines = suite.lines or ["pass"]
        if is_outlined:
            visible = set().union(*(each.variables for each in self.suites)) - {result}
            arguments = ", ".join(["thread", *sorted(visible.intersection(_VARIABLE.findall("\n".join(lines))))])
            call = f"part{next(self._numbers)}({arguments})"
            self.outlined += generator(call, [*lines, f"return {result}"])
            lines = [f"{result or '_'} = yield from {call}"]
        outer.lines += [header, *indented(lines)]


def indented(lines: list[str]) -> list[str]:
    return [" " + line for line in lines]


def generator(signature: str, lines: list[str]) -> list[str]:
    return [f"def {signature}:", *indented([*lines, "return", "yield"])]
