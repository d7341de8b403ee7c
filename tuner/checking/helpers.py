"""Kernels that draw inputs and compare outputs where they lie. They are kernel IR, so every back end has them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from enum import IntEnum

from loomtune.compiler.ir import Buffer, Const, Expr, For, Let, Stmt, Store, Var
from loomtune.compiler.ir.build import all_of, call, cast, eq, le, lt
from loomtune.compiler.ir.dtypes import BITS, BOOL, FLOATS, INDEX, UNSIGNED, is_integer
from loomtune.compiler.ir.index import ceildiv
from loomtune.compiler.ir.kernel import Kernel, Program
from loomtune.compiler.ir.stmt import PARALLEL, UNROLLED, seq, when
from loomtune.compiler.target import Target

DRAW, COMPARE, SAME, COPY = "draw", "compare", "same", "copy"
_THREADS, _PER_THREAD, _PER_CPU_TASK = 256, 8, 4096
_PEAK = 32.0


class Pattern(IntEnum):
    """What `draw` fills a buffer with. Integers are the same values, scaled."""

    NORMAL = 0
    # 2 and -3, with mean zero: sums are exact in any order, and no fewer than five terms can cancel.
    WHOLE = 1
    # Zero but for about one element in `span`, and the two ends of two rows in three. One end then dominates.
    SPIKES = 2
    POSITIVE = 3
    # Uniform in [0, span).
    RANGE = 4
    BITS = 5
    # Differences of neighbouring heights along a row: odd numbers that sum to about zero, which no type rounds.
    BALANCED = 6


def _word(value: int) -> Expr:
    return Const(value, "uint32")


def _select(condition: Expr, then: Expr, otherwise: Expr) -> Expr:
    return call("select", condition, then, otherwise)


class _Body:
    def __init__(self) -> None:
        self.lets: list[Stmt] = []

    def let(self, value: Expr) -> Var:
        self.lets.append(Let(var := Var("value", dtype=value.dtype), value))
        return var

    def scrambled(self, word: Expr) -> Expr:
        """Wellons's lowbias32 hash."""
        for shift, factor in ((16, 0x7FEB352D), (15, 0x846CA68B), (16, 1)):
            word = self.let(word)
            word = call("bitwise_xor", word, call("shift_right", word, _word(shift))) * _word(factor)
        return self.let(word)


def _number(value: float) -> Expr:
    return Const(value, "float32")


class _Drawing(_Body):
    """One element of one pattern."""

    def __init__(self, settings: Buffer, index: Expr) -> None:
        super().__init__()
        self.seed, self.span, self.stride, self.length, self.variant = (self.let(settings[at]) for at in range(1, 6))
        self.position = self.let(cast(index, "uint32"))
        self.word = self.scrambled(self.scrambled(self.seed) + self.position)

    def next_word(self) -> Expr:
        self.word = self.scrambled(self.word + _word(0x9E3779B9))
        return self.word

    def normal(self) -> Expr:
        """The sum of six uniform numbers: close to normal, and far cheaper than a logarithm and a cosine."""
        words = [self.word, self.next_word(), self.next_word()]
        steps = (("shift_right", 16), ("bitwise_and", 0xFFFF))
        halves = [call(op, word, _word(by)) for word in words for op, by in steps]
        return self.let((cast(sum(halves[1:], halves[0]), "float32") - 3 * 65535.0) * (2**0.5 / 65536))

    def spike(self) -> Expr:
        position, stride, length = self.position, self.stride, self.length
        along, row = self.let(position // stride % length), position // stride // length + position % stride
        turn = self.let((row + self.variant) % _word(3))
        is_first, is_last = eq(along, 0), eq(along + _word(1), length)
        is_highest = call("or", call("and", is_last, eq(turn, 0)), call("and", is_first, eq(turn, 1)))
        is_spike = call("or", eq(self.word % self.span, 0), call("and", call("or", is_first, is_last), lt(turn, 2)))
        return self.let(_select(is_highest, _number(_PEAK + 1), _select(is_spike, _number(_PEAK), _number(0))))

    def balanced(self) -> Expr:
        def height(place: Expr, step: Expr) -> Expr:
            return cast(call("bitwise_and", self.scrambled(self.seed + place), _word(6)) + step % _word(2), "float32")

        along = self.let(self.position // self.stride % self.length)
        return height(self.position + self.stride, along + _word(1)) - height(self.position, along)

    def value(self, pattern: Pattern, dtype: str) -> Expr:
        if pattern is Pattern.RANGE:
            return self.word % self.span
        if pattern is Pattern.BITS:
            bits = cast(self.word, dtype)
            if BITS[dtype] == 64:
                return call("shift_left", bits, Const(32, dtype)) + cast(self.next_word(), dtype)
            return bits
        if pattern is Pattern.SPIKES:
            spike, is_odd = self.spike(), eq(self.variant % _word(2), 1)
            if dtype == BOOL:
                return call("ne", lt(0, spike), is_odd)
            value = _select(is_odd, _number(0) - spike, spike)
        elif pattern is Pattern.WHOLE:
            value = _select(lt(self.word % _word(5), 3), _number(2), _number(-3))
        elif pattern is Pattern.BALANCED:
            value = self.balanced()
        else:
            value = self.normal() if pattern is Pattern.NORMAL else call("abs", self.normal()) + 0.25
        if dtype == BOOL:
            return lt(0, value)
        if dtype in FLOATS:
            return value
        scaled = value * _number(3 if pattern is Pattern.SPIKES else 20)
        return call("abs", scaled) if dtype in UNSIGNED else scaled


def _draw(out: Buffer, settings: Buffer, index: Expr) -> Stmt:
    branches = []
    for pattern in Pattern:
        if pattern not in (Pattern.RANGE, Pattern.BITS) or is_integer(out.dtype):
            drawing = _Drawing(settings, index)
            store = Store(out[index], cast(drawing.value(pattern, out.dtype), out.dtype))
            branches.append(when(eq(settings[0], pattern), seq([*drawing.lets, store])))
    return seq(branches)


def _compare(buffers: Sequence[Buffer], flag: Stmt, index: Expr) -> Stmt:
    body = _Body()
    got, low, high = (body.let(buffer[index]) for buffer in buffers)
    is_inside = all_of([le(low, got), le(got, high)])
    return seq([*body.lets, when(all_of([le(low, high), call("not", is_inside)]), flag)])


def _over_elements(
    params: Sequence[Buffer], symbols: Sequence[Var], target: Target, element: Callable[[Expr], Stmt]
) -> Program:
    count = symbols[0]
    if target.is_gpu:
        block, thread = Var("block", ceildiv(count, _THREADS * _PER_THREAD)), Var("thread", _THREADS)
        step = Var("step", _PER_THREAD)
        index = (block * _PER_THREAD + step) * _THREADS + thread
        body = For(step, when(lt(index, count), element(index)), UNROLLED if params[2:] else "serial")
    else:
        block, thread = Var("block", 1), Var("thread", 1)
        task, step = Var("task", ceildiv(count, _PER_CPU_TASK)), Var("step", _PER_CPU_TASK)
        index = task * _PER_CPU_TASK + step
        body = For(task, For(step, when(lt(index, count), element(index))), PARALLEL)
    return Program("helper", tuple(params), (), tuple(symbols), (Kernel("helper", block, thread, body),))


def helper_program(kind: str, dtype: str, target: Target) -> Program:
    """Parameters, then sizes:

    - `draw`: out, settings (pattern, seed, span, stride and length of a row, variant); count
    - `compare`: got, low, high, flags; count, the flag to set if an element lies outside its interval
    - `same`: one, other, flags; count, the flag to set if they differ
    - `copy`: to, source; count
    """
    # WGSL has no 64-bit indices.
    count = Var("count", None, INDEX, (0, 2**30) if target.kind == "webgpu" else None)
    slot = Var("slot", None, INDEX, (0, 2**20))
    dtype = "uint8" if dtype == BOOL and kind == COMPARE and target.kind != "webgpu" else dtype
    first, second, third = (Buffer(name, (count,), dtype) for name in ("first", "second", "third"))
    flags = Buffer("flags", (slot + 1,), "int32")
    flag = Store(flags[slot], Const(1, "int32"))
    if kind == DRAW:
        settings = Buffer("settings", (6,), "uint32")
        return _over_elements((first, settings), (count,), target, lambda index: _draw(first, settings, index))
    if kind == COPY:
        return _over_elements((first, second), (count,), target, lambda index: Store(first[index], second[index]))
    if kind == SAME:
        params: tuple[Buffer, ...] = (first, second, flags)
        return _over_elements(
            params, (count, slot), target, lambda index: when(call("ne", first[index], second[index]), flag)
        )
    params = (first, second, third, flags)
    return _over_elements(params, (count, slot), target, lambda index: _compare(params[:3], flag, index))
