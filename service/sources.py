"""A module with a schedule applied, as script or as generated source."""

from __future__ import annotations

from typing import Literal

from loomtune.compiler import script
from loomtune.compiler.errors import RefusalError
from loomtune.compiler.ir.stmt import Function, Module
from loomtune.compiler.target import CPU, CUDA, WEBGPU, Target

Language = Literal["script", "cuda", "c", "wgsl"]
_TARGETS = {"cuda": CUDA, "c": CPU, "wgsl": WEBGPU}


def scheduled_module(text: str | bytes, schedule: str | bytes | None, function: str | None = None) -> Module:
    module = script.parse(text)
    if function is not None:
        module = Module({function: script.select_function(module, function)}, module.notices)
    if schedule is None:
        return module
    from loomtune.compiler.schedule import apply_to_module

    try:
        return apply_to_module(module, schedule)
    except RefusalError as refusal:
        # There are two texts, and the position is in the second.
        raise RefusalError(f"in the schedule: {refusal.reason}", refusal.line, refusal.column, refusal.code) from None


def render(module: Module, language: Language) -> str:
    if language == "script":
        return script.print_module(module)
    return "\n".join(source_of(function, _TARGETS[language]) for function in module.functions.values())


def source_of(function: Function, target: Target) -> str:
    from loomtune.compiler.lower import lower

    program = lower(function, target)
    if target.kind == "cpu":
        from loomtune.compiler.codegen.c import emit_c

        return emit_c(program, target)
    if target.kind == "webgpu":
        from loomtune.compiler.codegen.wgsl import emit_wgsl

        return emit_wgsl(program, target)
    from loomtune.compiler.codegen.cuda import emit_cuda

    return emit_cuda(program, target)
