"""Expression nodes. All but variables are interned, so equal expressions are one object and `is` compares them.

Build them with the functions in `build` and `index` (or the operators), which keep indices canonical.
"""

from __future__ import annotations

import itertools
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Self, TypeVar, cast

from loomtune.compiler.ir.dtypes import FLOATS, INDEX, INTEGER_RANGES, round_to, size_of
from loomtune.compiler.ir.intrinsics import INTRINSICS, Effect

# The largest value that a symbolic size may take.
LARGEST_SIZE = 2**40

_NOTHING: frozenset[Var] = frozenset()
_serials = itertools.count()
# Plain weak references, swept in bulk: a WeakValueDictionary's callbacks took a tenth of the time of lowering.
_interned: dict[Hashable, Callable[[], Expr | None]] = {}
_FEWEST_SWEPT = 2**14
_sweep_at = _FEWEST_SWEPT
_small: dict[float, Expr] = {}
_intern_lock = threading.Lock()
_Node = TypeVar("_Node", bound="Expr")


class Expr:
    """`low` and `high` bound an integer or boolean, inclusively; they mean nothing for other types."""

    __slots__ = ("__weakref__", "args", "dtype", "has_load", "high", "is_pure", "low", "serial", "variables")

    dtype: str
    args: tuple[Expr, ...]
    low: int
    high: int
    variables: frozenset[Var]
    has_load: bool
    is_pure: bool
    serial: int

    def _describe(self, dtype: str, args: tuple[Expr, ...], bounds: tuple[int, int] | None = None) -> None:
        self.dtype = dtype
        self.args = args
        self.low, self.high = bounds or INTEGER_RANGES.get(dtype, (0, 0))
        self.serial = next(_serials)
        variables, has_load, is_pure = _NOTHING, False, True
        for arg in args:
            variables = variables | arg.variables if variables else arg.variables
            has_load |= arg.has_load
            is_pure &= arg.is_pure
        self.variables, self.has_load, self.is_pure = variables, has_load, is_pure

    def __add__(self, other: Expr | float) -> Expr:
        return build.binary("add", self, other)

    def __radd__(self, other: float) -> Expr:
        return build.binary("add", other, self)

    def __sub__(self, other: Expr | float) -> Expr:
        return build.binary("sub", self, other)

    def __rsub__(self, other: float) -> Expr:
        return build.binary("sub", other, self)

    def __mul__(self, other: Expr | float) -> Expr:
        return build.binary("mul", self, other)

    def __rmul__(self, other: float) -> Expr:
        return build.binary("mul", other, self)

    def __truediv__(self, other: Expr | float) -> Expr:
        return build.binary("div", self, other)

    def __floordiv__(self, other: Expr | int) -> Expr:
        return build.binary("floordiv", self, other)

    def __mod__(self, other: Expr | int) -> Expr:
        return build.binary("floormod", self, other)

    def __neg__(self) -> Expr:
        return build.call("neg", self)


def _absent() -> None:
    return None


def _keep(key: Hashable, node: _Node) -> _Node:
    global _sweep_at
    with _intern_lock:
        if (other := _interned.pop(key, _absent)()) is not None:
            node = cast(_Node, other)
        _interned[key] = weakref.ref(node)
        if len(_interned) > _sweep_at:
            # Newest first, since a key keeps the operands of its node alive.
            keys = list(_interned)
            while keys:
                if _interned[old := keys.pop()]() is None:
                    del _interned[old]
            _sweep_at = max(2 * len(_interned), _FEWEST_SWEPT)
        return node


class Const(Expr):
    __slots__ = ("value",)

    value: float

    def __new__(cls, value: float, dtype: str = INDEX) -> Self:
        if dtype == INDEX and (small := _small.get(value)) is not None:
            return cast(Self, small)
        if dtype != INDEX:
            value = round_to(value, dtype)
        # The hexadecimal form tells -0.0 from 0.0 and makes NaN equal itself.
        key = (dtype, float(value).hex() if dtype in FLOATS else value)
        if (node := _interned.get(key, _absent)()) is not None:
            return cast(Self, node)
        node = object.__new__(cls)
        node._describe(dtype, (), None if dtype in FLOATS else (int(value), int(value)))
        node.value = value if dtype in FLOATS else int(value)
        return _keep(key, node)

    def __repr__(self) -> str:
        return repr(self.value) if self.dtype == INDEX else f"{self.dtype}({self.value})"


class Var(Expr):
    """A loop or axis variable runs over [0, extent). An index with no extent or bounds is a symbolic size."""

    __slots__ = ("extent", "name")

    def __init__(
        self, name: str, extent: Expr | int | None = None, dtype: str = INDEX, bounds: tuple[int, int] | None = None
    ) -> None:
        self.name = name
        self.extent = Const(extent) if isinstance(extent, int) else extent
        if bounds is None and dtype == INDEX:
            bounds = (0, LARGEST_SIZE if self.extent is None else max(self.extent.high - 1, 0))
        self._describe(dtype, (), bounds)
        self.variables = frozenset((self,))

    def __repr__(self) -> str:
        return self.name


class Buffer:
    """A dense row-major array, compared by identity. The scope is "global", "shared" or "local"."""

    __slots__ = ("__weakref__", "dtype", "name", "scope", "shape")

    def __init__(self, name: str, shape: Sequence[Expr | int], dtype: str, scope: str = "global") -> None:
        self.name = name
        self.shape = tuple(Const(extent) if isinstance(extent, int) else extent for extent in shape)
        self.dtype = dtype
        self.scope = scope

    @property
    def size(self) -> Expr:
        return build.product(self.shape)

    @property
    def nbytes(self) -> Expr:
        return self.size * size_of(self.dtype)

    def __getitem__(self, indices: Expr | int | tuple[Expr | int, ...]) -> Load:
        each = indices if isinstance(indices, tuple) else (indices,)
        return Load(self, tuple(Const(index) if isinstance(index, int) else index for index in each))

    def __repr__(self) -> str:
        return self.name


class Load(Expr):
    """`args` are the subscripts."""

    __slots__ = ("buffer",)

    buffer: Buffer

    def __new__(cls, buffer: Buffer, indices: tuple[Expr, ...]) -> Self:
        key = (buffer, indices)
        if (node := _interned.get(key, _absent)()) is not None:
            return cast(Self, node)
        node = object.__new__(cls)
        node._describe(buffer.dtype, indices)
        node.buffer = buffer
        node.has_load = True
        return _keep(key, node)

    def __repr__(self) -> str:
        return f"{self.buffer.name}{list(self.args)}"


class Call(Expr):
    """An operation from `INTRINSICS`."""

    __slots__ = ("op",)

    op: str

    def __new__(cls, op: str, args: tuple[Expr, ...], dtype: str, bounds: tuple[int, int] | None = None) -> Self:
        key = (op, args, dtype)
        if (node := _interned.get(key, _absent)()) is not None:
            return cast(Self, node)
        node = object.__new__(cls)
        node._describe(dtype, args, bounds)
        node.op = op
        node.is_pure &= INTRINSICS[op].effect is Effect.PURE
        return _keep(key, node)

    def __repr__(self) -> str:
        return f"{self.op}({', '.join(map(repr, self.args))})"


class Affine(Expr):
    """An index `offset + sum(coefficient * atom)`, largest coefficient first. The atoms are `args`."""

    __slots__ = ("coefficients", "offset")

    coefficients: tuple[int, ...]
    offset: int

    def __new__(cls, atoms: tuple[Expr, ...], coefficients: tuple[int, ...], offset: int) -> Self:
        key = (atoms, coefficients, offset)
        if (node := _interned.get(key, _absent)()) is not None:
            return cast(Self, node)
        low = high = offset
        for atom, coefficient in zip(atoms, coefficients, strict=True):
            low += coefficient * (atom.low if coefficient > 0 else atom.high)
            high += coefficient * (atom.high if coefficient > 0 else atom.low)
        node = object.__new__(cls)
        node._describe(INDEX, atoms, (low, high))
        node.coefficients = coefficients
        node.offset = offset
        return _keep(key, node)

    def __repr__(self) -> str:
        terms = [f"{atom!r}*{factor}" for atom, factor in zip(self.args, self.coefficients, strict=True)]
        return "(" + " + ".join([*terms, str(self.offset)]) + ")"


# Kept alive, since simplification would otherwise make and drop them all the time.
_small.update({value: Const(value) for value in range(-64, 257)})
ZERO = Const(0)
ONE = Const(1)
TRUE = Const(1, "bool")
FALSE = Const(0, "bool")

# The operators above build through this module, which needs the nodes first.
from loomtune.compiler.ir import build  # noqa: E402
