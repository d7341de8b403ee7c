"""Recognises loops over the four bytes that make a 32-bit word in each lane of a vector."""

from __future__ import annotations

from typing import NamedTuple

from loomtune.compiler.ir import Call, Const, Expr, For, Load, Store, Var
from loomtune.compiler.ir.products import unwidened
from loomtune.compiler.ir.traverse import loads, substitute

BYTES = ("int8", "uint8")
IN_WORD = 4


class Word(NamedTuple):
    """The first lane's first byte."""

    first: Load
    is_shared: bool


class Dot(NamedTuple):
    """`total += shared . own`, where every lane has the same `shared` word."""

    total: Load
    shared: Load
    own: Load


def _only_store(loop: For) -> Store | None:
    is_word = isinstance(loop.extent, Const) and loop.extent.low == IN_WORD
    return loop.body if is_word and isinstance(loop.body, Store) else None


def _word(element: Expr, byte: Var, lane: Var) -> Word | None:
    if not isinstance(element, Load) or element.dtype not in BYTES or element.args[0].has_load:
        return None
    start = element.args[0] - byte
    for first, is_shared in ((start, True), (start - lane * IN_WORD, False)):
        if first.variables.isdisjoint((byte, lane)):
            return Word(element.buffer[first], is_shared)
    return None


def as_dot(loop: For, lane: Var) -> Dot | None:
    store = _only_store(loop)
    if store is None or store.target.dtype != "int32" or loop.var in store.target.variables:
        return None
    if not isinstance(update := store.value, Call) or update.op != "add" or update.args[0] is not store.target:
        return None
    if not isinstance(term := update.args[1], Call) or term.op != "mul":
        return None
    words = {word.is_shared: word.first for side in term.args if (word := _word(unwidened(side), loop.var, lane))}
    return Dot(store.target, words[True], words[False]) if len(words) == 2 else None


def as_interleaving(loop: For, lane: Var) -> tuple[Load, list[Expr]] | None:
    """The first byte that the loop stores, and the value of each byte of a word."""
    store = _only_store(loop)
    if store is None or (word := _word(store.target, loop.var, lane)) is None or word.is_shared:
        return None
    if any(load.buffer is store.target.buffer for load in loads(store.value)):
        return None
    return word.first, [substitute(store.value, {loop.var: Const(byte)}) for byte in range(IN_WORD)]
