"""C11 with OpenMP, for gcc and clang. It includes no header, because parsing them costs more than a small kernel."""

from __future__ import annotations

from collections.abc import Mapping
from typing import ClassVar

from loomtune.compiler.codegen.clike import STORAGE_TYPES, CLikePrinter
from loomtune.compiler.ir import Allocate, Const, For
from loomtune.compiler.ir.kernel import Program
from loomtune.compiler.ir.stmt import PARALLEL, UNROLLED, VECTORIZED
from loomtune.compiler.target import Target

# Threads may have as little as 512 KiB of stack, so larger buffers go to the heap.
LARGEST_ON_STACK = 2**17
_BITS = "union { float f; unsigned u; } v; "


class CPrinter(CLikePrinter):
    helper_qualifier = "static inline"
    widen_half: ClassVar[Mapping[str, str]] = {
        "bfloat16": _BITS + "v.u = (unsigned)a << 16; return v.f;",
        "float16": _BITS + "v.u = (a & 0x7fffu) << 13; v.f *= 0x1p112f; if ((a & 0x7c00) == 0x7c00) v.u |= 0x7f800000u;"
        " v.u |= (a & 0x8000u) << 16; return v.f;",
    }
    narrow_half: ClassVar[Mapping[str, str]] = {
        "bfloat16": _BITS + "v.f = a; return a != a ? 0x7fc0 : (v.u + 0x7fff + (v.u >> 16 & 1)) >> 16;",
        "float16": _BITS + "v.f = a; unsigned s = v.u >> 16 & 0x8000, m = v.u &= 0x7fffffff; v.f += 0.5f; return s |"
        " (m > 0x7f800000 ? 0x7e00 : m >= 0x47800000 ? 0x7c00 : m < 0x38800000 ? v.u - 0x3f000000 :"
        " (m - 0x37fff001 + (m >> 13 & 1)) >> 13);",
    }

    def math(self, op: str, kind: str, args: list[str]) -> str:
        if op == "rsqrt":
            return f"(1 / {self.math('sqrt', kind, args)})"
        if op == "exp10":
            return self.math("pow", kind, ["10", *args])
        return "__builtin_" + super().math(op, kind, args)

    def loop_pragma(self, loop: For) -> str | None:
        if loop.kind == PARALLEL:
            return "#pragma omp parallel for schedule(static)"
        if loop.kind == UNROLLED and isinstance(loop.extent, Const):
            return f"#pragma GCC unroll {min(max(loop.extent.low, 1), 64)}"
        return "#pragma omp simd" if loop.kind == VECTORIZED else None

    def allocate(self, stmt: Allocate) -> None:
        buffer = stmt.buffer
        if buffer.nbytes.high <= LARGEST_ON_STACK:
            super().allocate(stmt)
            return
        release = self.helper("release", "void", "void *a", "__builtin_free(*(void **)a);")
        memory = f"__builtin_malloc({self.expr(buffer.nbytes)})"
        self.line(f"{STORAGE_TYPES[buffer.dtype]} *{self.name(buffer)} __attribute__((cleanup({release}))) = {memory};")


def emit_c(program: Program, target: Target) -> str:
    """Exports `loomtune_call(buffers, sizes)`: the parameters then the workspace, and the symbolic sizes."""
    printer = CPrinter(program)
    printer.line("#include <stdint.h>")
    with printer.braces("void loomtune_call(void **buffers, const int64_t *sizes)"):
        for position, buffer in enumerate((*program.params, *program.workspace)):
            printer.line(f"{STORAGE_TYPES[buffer.dtype]} *restrict {printer.name(buffer)} = buffers[{position}];")
        for position, symbol in enumerate(program.symbols):
            printer.line(f"const long long {printer.name(symbol)} = sizes[{position}];")
        for kernel in program.kernels:
            with printer.braces(""):
                printer.stmt(kernel.body)
    return printer.source()
