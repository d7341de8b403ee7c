"""What primitives take and return. A handle is valid in the schedule that gave it, and in its later copies."""

from __future__ import annotations

from dataclasses import dataclass

from loomtune.compiler.ir import Var


class Handle:
    __slots__ = ()


@dataclass(slots=True, unsafe_hash=True)
class BlockHandle(Handle):
    function: str
    # As it was when the handle was given.
    name: str


@dataclass(slots=True, unsafe_hash=True)
class LoopHandle(Handle):
    var: Var


@dataclass(slots=True, eq=False)
class Sample(Handle):
    """An integer that a sampling instruction chose."""

    value: int


# A block's name stands for `get_sblock(name)`.
BlockRef = BlockHandle | str
