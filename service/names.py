"""Carries a trace from one function to another that differs only in its names."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from loomtune.compiler import script
from loomtune.compiler.errors import RefusalError
from loomtune.compiler.ir.key import block_names
from loomtune.compiler.ir.stmt import Function


def translate(schedules: Sequence[str], source_text: str, target_text: str) -> list[str]:
    source, target = (script.select_function(script.parse(text), None) for text in (source_text, target_text))
    if _names(source) == _names(target):
        return list(schedules)
    translated = {schedule: _translate(schedule, source, target) for schedule in set(schedules)}
    return [translated[schedule] for schedule in schedules]


def _names(function: Function) -> list[str]:
    """All that a trace can mention: a primitive names the blocks that it makes after blocks and buffers."""
    buffers = [buffer.name for buffer in (*function.params, *function.temporaries)]
    return [*block_names(function), *buffers, *(symbol.name for symbol in function.symbols)]


def _translate(schedule: str, source: Function, target: Function) -> str:
    """In a stored trace only lookups hold names, and at every step the two functions' blocks correspond in order."""
    places: list[int | None] = []

    def note(name: str, blocks: list[str]) -> str:
        places.append(blocks.index(name) if name in blocks else None)
        return name

    def rename(name: str, blocks: list[str]) -> str:
        return name if (place := places.pop(0)) is None else blocks[place]

    symbols = [symbol.name for symbol in source.symbols]
    try:
        _replay(schedule, source, symbols, note)
        return _replay(schedule, target, symbols, rename)
    except RefusalError:
        # An older compiler's trace that this one refuses under any names. Its job and record can still be read.
        return schedule


def _replay(text: str, function: Function, symbols: Sequence[str], look_up: Callable[[str, list[str]], str]) -> str:
    from loomtune.compiler.schedule.read_python import read_python
    from loomtune.compiler.schedule.schedule import Schedule
    from loomtune.compiler.schedule.trace import PRIMITIVES

    sch = Schedule(function)

    def call(name: str, args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        if name in ("get_sblock", "get_block"):
            return sch.get_sblock(look_up(args[0] if args else keywords["name"], block_names(sch.function)))
        if name not in PRIMITIVES:
            raise RefusalError(f"there is no primitive named {name!r}")
        return PRIMITIVES[name].call(sch, *args, **keywords)

    read_python(text, call, dict(zip(symbols, function.symbols, strict=True)).get)
    return sch.trace.as_python()
