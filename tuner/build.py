"""From a function and its schedule to something that a device can load. No device is needed."""

from __future__ import annotations

import hashlib
from typing import NamedTuple

from loomtune.compiler.ir import Function
from loomtune.compiler.ir.kernel import Program
from loomtune.compiler.lower import lower
from loomtune.compiler.schedule import apply_trace
from loomtune.compiler.target import Target
from loomtune.tuner import nvshmem, toolchain
from loomtune.tuner.plans import plan_of
from loomtune.tuner.rules import default_schedule
from loomtune.tuner.runtime.plan import Plan


class Built(NamedTuple):
    plan: Plan
    source: str
    # A cubin, a shared library or WGSL. Empty in a draft.
    binary: bytes
    # Of the source and the launches: equal digests mean equal behaviour.
    digest: str


def lower_scheduled(function: Function, target: Target) -> Program:
    """Nests that have no schedule yet get the default one."""
    return lower(function if function.is_handwritten else default_schedule(function, target).function, target)


def prepare(function: Function, target: Target, schedule: str = "") -> Program:
    """Lowers the function under a trace, exactly as the search did when it measured that trace."""
    if schedule.strip():
        return lower(apply_trace(function, schedule).function, target)
    return lower_scheduled(function, target)


def emit(program: Program, target: Target) -> str:
    if target.kind == "cpu":
        from loomtune.compiler.codegen.c import emit_c

        return emit_c(program, target)
    if target.kind == "webgpu":
        from loomtune.compiler.codegen.wgsl import emit_wgsl

        return emit_wgsl(program, target)
    from loomtune.compiler.codegen.cuda import emit_cuda

    return emit_cuda(program, target)


def draft(program: Program, target: Target, function: Function | None = None) -> Built:
    """All but the binary, which takes far longer."""
    plan, source = plan_of(program, function), emit(program, target)
    launches = repr((plan["kernels"], plan["workspace"]))
    return Built(plan, source, b"", hashlib.sha256((source + launches).encode()).hexdigest()[:16])


def compile_draft(built: Built, target: Target) -> Built:
    if target.kind == "cpu":
        return built._replace(binary=toolchain.compile_c(built.source))
    if target.kind == "webgpu":
        return built._replace(binary=built.source.encode())
    compile_source = nvshmem.compile_linked if nvshmem.is_needed(built.source) else toolchain.compile_cuda
    return built._replace(binary=compile_source(built.source, target))


def build(function: Function, target: Target, schedule: str = "") -> Built:
    return compile_draft(draft(prepare(function, target, schedule), target, function), target)
