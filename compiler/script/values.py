"""What a name can stand for while a function is read, beside numbers, strings, tuples, expressions and buffers."""

from __future__ import annotations

import ast
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from loomtune.compiler.errors import RefusalError
from loomtune.compiler.ir import Buffer, Const, Expr, Load, build
from loomtune.compiler.ir.construct import limits
from loomtune.compiler.ir.construct.promote import as_index, describe, integer
from loomtune.compiler.ir.dtypes import FLOATS

# Packages that lead to the one namespace that TVM's releases call `T` and `I`.
_PACKAGES = {"tvm", "tvm_tirx", "script", "tir", "tirx", "s_tir", "ir", "parser", "ir_builder", "typing", "enum"}
_PACKAGES |= {"te"}
# NumPy's constants and scalar functions are read as those of `math`.
_RENAMED = {"numpy": "math"}


@dataclass(frozen=True, slots=True)
class Path:
    """A dotted name from an import. `T` itself is the empty path."""

    name: str = ""

    def child(self, attribute: str) -> Path:
        if self.name:
            return Path(f"{self.name}.{attribute}")
        return self if attribute in _PACKAGES else Path(_RENAMED.get(attribute, attribute))


@dataclass(frozen=True, slots=True)
class Symbol:
    """A symbolic size not yet tied to a function. Without a name, it takes the one that it is assigned to."""

    name: str | None
    is_wide: bool = True


@dataclass(frozen=True, slots=True)
class Unbound:
    """From `T.float32()`: a name that `T.Let` or `T.LetStmt` will give a value."""

    dtype: str


@dataclass(frozen=True, slots=True)
class Handle:
    """A parameter that waits for `T.match_buffer`."""

    name: str


@dataclass(eq=False, slots=True)
class Macro:
    node: ast.FunctionDef | ast.Lambda
    names: dict[str, Any]


@dataclass(eq=False, slots=True)
class Enumeration:
    """An enum, or a class of constants."""

    members: dict[str, Any]


@dataclass(eq=False, slots=True)
class View:
    """Another way to index a buffer's elements."""

    buffer: Buffer
    shape: tuple[Expr, ...]
    locate: Callable[[Sequence[Expr]], Load]

    @property
    def name(self) -> str:
        return self.buffer.name

    @property
    def dtype(self) -> str:
        return self.buffer.dtype


@dataclass(eq=False, slots=True)
class Region:
    """`A[i, 0:16]`."""

    source: Buffer | View
    starts: tuple[Expr, ...]
    extents: tuple[Expr, ...]


def element(source: Buffer | View, indices: Sequence[Expr]) -> Load:
    if len(indices) != len(source.shape):
        raise RefusalError(f"{source.name} has rank {len(source.shape)} but {len(indices)} subscripts")
    return Load(source, tuple(indices)) if isinstance(source, Buffer) else source.locate(indices)


def reshaped(first: Load, shape: Sequence[Expr], strides: Sequence[Expr] = ()) -> View:
    """The elements from `first` on, in memory order."""
    buffer = first.buffer
    start = build.flatten(first.args, buffer.shape)

    def locate(indices: Sequence[Expr]) -> Load:
        offset = build.flatten(indices, shape)
        if strides:
            offset = sum((index * stride for index, stride in zip(indices, strides, strict=True)), Const(0))
        if not buffer.shape and (offset.low, offset.high) != (0, 0):
            raise RefusalError(f"this is out of bounds of {buffer.name}, which has one element", code="out_of_bounds")
        return Load(buffer, tuple(build.unflatten(start + offset, buffer.shape)))

    return View(buffer, tuple(shape), locate)


def at_offset(first: Load, offset: object) -> Load:
    return reshaped(first, [first.buffer.size]).locate([as_index(offset)])


def sequence(value: object) -> tuple[Any, ...]:
    """A shape may be written without brackets when it has one extent."""
    return value if isinstance(value, tuple) else (value,)


def text(value: object, what: str) -> str:
    if not isinstance(value, str):
        raise RefusalError(f"{what} must be a string, not {describe(value)}")
    return value


def annotations_of(value: object) -> dict[str, Any]:
    """Annotations are plain data. Entries that hold targets or IR speak to TVM's own passes, and are dropped."""
    if value is None:
        return {}
    if not isinstance(value, dict):
        raise RefusalError(f"annotations must be a dictionary, not {describe(value)}")
    count = 0

    def plain(each: object, depth: int) -> Any:
        nonlocal count
        count += 1
        limits.require(count, limits.SEQUENCE_LENGTH, "the number of values in an annotation")
        limits.require(depth, limits.RANK, "the nesting of an annotation")
        if isinstance(each, tuple):
            return [plain(item, depth + 1) for item in each]
        if isinstance(each, dict):
            kept = ((key, item) for key, item in each.items() if not _names_object(item))
            return {_annotation_key(key): plain(item, depth + 1) for key, item in kept}
        if isinstance(each, Const) and (each.dtype in FLOATS or each.dtype == "bool"):
            return each.value if each.dtype in FLOATS else bool(each.value)
        return each if each is None or isinstance(each, str | bool | float) else integer(each, "an annotation")

    return dict(plain(value, 0))


def _names_object(value: object) -> bool:
    return any(
        isinstance(each, Buffer | View | Path | Expr) and not isinstance(each, Const) for each in sequence(value)
    )


def _annotation_key(key: str) -> str:
    if key.startswith("pragma_import"):
        raise RefusalError(f"{key} brings in foreign code, which a module cannot do", code="unsupported")
    return "tirx." + key.removeprefix("tir.") if key.startswith("tir.") else key
