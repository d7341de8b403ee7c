"""Element types, named as TVM names them."""

from __future__ import annotations

import math
import struct
import sys

# Loop variables and subscripts are mathematical integers. Code generation picks a width that holds their bounds.
INDEX = "index"
BOOL = "bool"
VOID = "void"
POINTER = "pointer"

FLOATS = {"float16": 16, "bfloat16": 16, "float32": 32, "float64": 64}
SIGNED = {f"int{width}": width for width in (8, 16, 32, 64)}
UNSIGNED = {f"uint{width}": width for width in (8, 16, 32, 64)}
BITS = {BOOL: 8, **FLOATS, **SIGNED, **UNSIGNED}

# Stored in 16 bits, but arithmetic on them is carried in float32 and rounds only at a cast or a store.
HALVES = ("float16", "bfloat16")

_LARGEST = {
    "float16": 65504.0,
    "bfloat16": (2 - 2**-7) * 2.0**127,
    "float32": (2 - 2**-23) * 2.0**127,
    "float64": sys.float_info.max,
}
INTEGER_RANGES = {
    BOOL: (0, 1),
    INDEX: (-(2**63), 2**63 - 1),
    **{name: (-(2 ** (width - 1)), 2 ** (width - 1) - 1) for name, width in SIGNED.items()},
    **{name: (0, 2**width - 1) for name, width in UNSIGNED.items()},
}


def size_of(dtype: str) -> int:
    return BITS[dtype] // 8


def is_integer(dtype: str) -> bool:
    return dtype in SIGNED or dtype in UNSIGNED or dtype == INDEX


def lowest(dtype: str) -> float:
    return -_LARGEST[dtype] if dtype in FLOATS else INTEGER_RANGES[dtype][0]


def highest(dtype: str) -> float:
    return _LARGEST[dtype] if dtype in FLOATS else INTEGER_RANGES[dtype][1]


def widened(dtype: str) -> str:
    return "float32" if dtype in HALVES else dtype


def round_to(value: float, dtype: str) -> float:
    """The nearest value of a float type, or the wrapped value of an integer type."""
    if dtype == BOOL:
        return int(bool(value))
    if dtype == INDEX:
        return int(value)
    if dtype not in FLOATS:
        low, high = INTEGER_RANGES[dtype]
        return int((int(value) - low) % (high - low + 1) + low)
    value = float(value)
    if dtype == "float64" or not math.isfinite(value):
        return value
    code = "e" if dtype == "float16" else "f"
    try:
        packed = struct.pack("<" + code, value)
    except OverflowError:
        return math.copysign(math.inf, value)
    if dtype == "bfloat16":
        word = int.from_bytes(packed, "little")
        packed = ((word + 0x7FFF + (word >> 16 & 1)) & 0xFFFF0000).to_bytes(4, "little")
    return float(struct.unpack("<" + code, packed)[0])
