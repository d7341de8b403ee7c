"""The CUDA text of the intrinsics that only hand-written kernels use."""

from __future__ import annotations

from collections.abc import Callable

from loomtune.compiler.codegen.clike import STORAGE_TYPES, CLikePrinter, value_type
from loomtune.compiler.ir import Call, Expr, Load, timers
from loomtune.compiler.ir.dtypes import BITS
from loomtune.compiler.ir.intrinsics import INTRINSICS, SIGNAL_COMPARISONS, SIGNAL_OPERATIONS, WAIT_SCOPES

# Source that has this line needs NVSHMEM's headers, device library and runtime.
NVSHMEM_HEADER = "#include <nvshmem.h>\n#include <nvshmemx.h>"

_WORDS = {16: "unsigned short", 32: "unsigned int", 64: "unsigned long long"}
_CONSTRAINTS = {32: "r", 64: "l"}

# A cooperative launch passes a workspace in two special registers; its second word is the barrier. The arrivals add up
# to 2**31, which flips the word's top bit and restores the rest, so nothing needs resetting.
_GRID_BARRIER = """
  unsigned int high, low, before, now;
  asm("mov.u32 %0, %%envreg1;" : "=r"(high));
  asm("mov.u32 %0, %%envreg2;" : "=r"(low));
  const unsigned long long word = ((unsigned long long)high << 32 | low) + 4;
  __syncthreads();
  if (threadIdx.x == 0) {
    const unsigned int share = blockIdx.x ? 1u : 0x80000001u - gridDim.x;
    asm volatile("atom.add.release.gpu.u32 %0, [%1], %2;" : "=r"(before) : "l"(word), "r"(share) : "memory");
    do asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(now) : "l"(word) : "memory");
    while (!((now ^ before) >> 31));
  }
  __syncthreads();
"""
_TRACE = "unsigned long long *trace, long long room, unsigned long long *tag, unsigned int *cursor"
_TIMER_INIT = f"""
  const unsigned int stream = blockIdx.x * groups + group;
  *cursor = 1 + stream;
  *tag = (unsigned long long)stream << {timers.STREAM_SHIFT};
  if (blockIdx.x == 0 && threadIdx.x == 0 && room > 0) *trace = (unsigned long long)groups << 32 | gridDim.x;
"""
_TIMER_RECORD = """
  if (!leads) return;
  unsigned int now;
  asm volatile("mov.u32 %0, %%globaltimer_lo;" : "=r"(now) :: "memory");
  if (*cursor < room) trace[*cursor] = (unsigned long long)now << 32 | *tag | code;
  *cursor += stride;
"""


def _element(pointer: Expr) -> Load:
    element = pointer.args[0]
    assert isinstance(element, Load)
    return element


def _grid_barrier(printer: CLikePrinter, call: Call) -> str:
    return f"{printer.helper('grid_barrier', 'void', '', _GRID_BARRIER)}()"


def _atomic_cas(printer: CLikePrinter, call: Call) -> str:
    word = _WORDS[BITS[call.dtype]]
    pointer, expected, value = map(printer.expr, call.args)
    return f"(({STORAGE_TYPES[call.dtype]})atomicCAS(({word} *){pointer}, ({word}){expected}, ({word}){value}))"


def _shuffle(printer: CLikePrinter, call: Call) -> str:
    value, number = map(printer.expr, call.args)
    form = call.op.removeprefix("shuffle").removesuffix("_index")
    return f"(({value_type(call)})__shfl{form}_sync(~0u, +{value}, (int){number}))"


def _wait_until(printer: CLikePrinter, call: Call) -> str:
    local, word, predicate, scope, backoff = call.args
    bits, reach = BITS[_element(word).dtype], WAIT_SCOPES[scope.low]

    def load(order: str) -> str:
        operands = f'"={_CONSTRAINTS[bits]}"(value) : "l"(__cvta_generic_to_global(word))'
        body = f'asm volatile("ld.{order}.{reach}.global.b{bits} %0, [%1];" : {operands} : "memory"); return value;'
        name = f"load_{order}_{reach}_{bits}"
        return f"{printer.helper(name, _WORDS[bits], 'const void *word', f'{_WORDS[bits]} value; {body}')}(word)"

    sleep = f" __nanosleep({backoff.low}u);" if backoff.low else ""
    loop = f"for (;;) {{ *seen = {load('relaxed')}; if ({printer.expr(predicate)}) break;{sleep} }}"
    parameters = f"{STORAGE_TYPES[_element(local).dtype]} *seen, const void *word"
    return (
        f'[&]({parameters}) {{ _Pragma("unroll 1") {loop} {load("acquire")}; }}'
        f"({printer.expr(local)}, {printer.expr(word)})"
    )


def _trace_operands(printer: CLikePrinter, trace: Expr, *rest: Expr) -> str:
    """A record that does not fit in the buffer is dropped."""
    first = _element(trace)
    return ", ".join(map(printer.expr, (trace, first.buffer.size - first.args[0], *rest)))


def _timer_init(printer: CLikePrinter, call: Call) -> str:
    name = printer.helper("timer_init", "void", f"{_TRACE}, unsigned int groups, unsigned int group", _TIMER_INIT)
    return f"{name}({_trace_operands(printer, *call.args)})"


def _timer_record(printer: CLikePrinter, call: Call) -> str:
    kind = {"timer_start": timers.START, "timer_end": timers.END, "timer_finalize": timers.FINALIZE}[call.op]
    event, operands = (0, call.args) if kind == timers.FINALIZE else (call.args[0].low, call.args[1:])
    parameters = f"{_TRACE}, unsigned int stride, bool leads, unsigned int code"
    name = printer.helper("timer_record", "void", parameters, _TIMER_RECORD)
    record = f"{name}({_trace_operands(printer, *operands)}, {event << timers.EVENT_SHIFT | kind})"
    # The fence keeps the timed accesses inside the interval.
    return f"({record}, __threadfence_block())" if kind == timers.START else f"(__threadfence_block(), {record})"


def _nvshmem(printer: CLikePrinter, call: Call) -> str:
    printer.helpers.setdefault("nvshmem", NVSHMEM_HEADER)
    name, args = call.op.removeprefix("nvshmem_"), [printer.expr(arg) for arg in call.args]
    if not args:
        return f"{call.op}()"
    if name == "wait_until":
        comparison = f"NVSHMEM_CMP_{SIGNAL_COMPARISONS[call.args[1].low].upper()}"
        return f"nvshmem_uint64_wait_until((uint64_t *){args[0]}, {comparison}, {args[2]})"
    if "signal" in name:
        args[-4] = f"(uint64_t *){args[-4]}"
        args[-2] = f"NVSHMEM_SIGNAL_{SIGNAL_OPERATIONS[call.args[-2].low].upper()}"
    # The library would index its tables with any number, so a PE that does not exist stops the kernel.
    check = "if (pe < 0 || pe >= nvshmem_n_pes()) __trap(); return (int)pe;"
    args[-1] = f"{printer.helper('checked_pe', 'int', 'long long pe', check)}({args[-1]})"
    if name == "signal":
        return f"nvshmemx_signal_op({', '.join(args)})"
    form = next((suffix for suffix in ("_warp", "_block") if name.endswith(suffix)), "")
    function = f"nvshmem{'x' if form else ''}_{name[:3]}mem{name[3:].removesuffix(form)}_nbi{form}"
    return f"{function}({', '.join(args)})"


HANDWRITTEN: dict[str, Callable[[CLikePrinter, Call], str]] = {
    "grid_barrier": _grid_barrier,
    "atomic_cas": _atomic_cas,
    **dict.fromkeys(("shuffle_index", "shuffle_down", "shuffle_up"), _shuffle),
    "wait_until": _wait_until,
    "timer_init": _timer_init,
    **dict.fromkeys(("timer_start", "timer_end", "timer_finalize"), _timer_record),
    **dict.fromkeys((op for op in INTRINSICS if op.startswith("nvshmem_")), _nvshmem),
}
