"""Turns the records of in-kernel timers into a trace that Perfetto opens."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from loomtune.compiler.errors import RefusalError
from loomtune.compiler.ir import Buffer, Call, Function, Load, timers
from loomtune.compiler.ir.traverse import expressions, nodes

if TYPE_CHECKING:
    from numpy.typing import NDArray

_PHASES = {timers.START: "B", timers.END: "E", timers.INSTANT: "i"}
_PERIOD = 2**32


class Record(NamedTuple):
    block: int
    group: int
    event: int
    kind: int
    # Since the earliest record.
    nanoseconds: int


def trace_buffer(function: Function) -> Buffer | None:
    """The buffer that the function's timers write to."""
    for call in nodes(*expressions(function.body)):
        if isinstance(call, Call) and call.op == "timer_init" and isinstance(first := call.args[0].args[0], Load):
            return first.buffer
    return None


def records(words: NDArray[Any]) -> list[Record]:
    """The records of a trace buffer, each stream's in order."""
    if words.dtype.name != "uint64" or not words.size:
        raise RefusalError(f"a timer trace is an array of uint64, not {words.size} of {words.dtype}", code="bad_trace")
    header, *body = words.ravel().tolist()
    groups, blocks = divmod(header, _PERIOD)
    if not groups or not blocks:
        raise RefusalError("the trace has no header: thread 0 of block 0 must call timer_init", code="bad_trace")
    found: list[Record] = []
    latest: dict[int, int] = {}
    finalized: set[int] = set()
    for place, word in enumerate(body, 1):
        clock, tag = divmod(word, _PERIOD)
        stream, code = divmod(tag, 1 << timers.STREAM_SHIFT)
        if not word or stream in finalized:
            continue
        if stream >= blocks * groups:
            raise RefusalError(
                f"word {place} of the trace is no record: the buffer must start as zeros", code="bad_trace"
            )
        # The clock wraps, so a time is the first that follows its stream's last, or the nearest to the first of all.
        earliest = latest.get(stream, found[0].nanoseconds - _PERIOD // 2 if found else clock)
        latest[stream] = earliest + (clock - earliest) % _PERIOD
        event, kind = divmod(code, 1 << timers.EVENT_SHIFT)
        found.append(Record(stream // groups, stream % groups, event, kind, latest[stream]))
        if kind == timers.FINALIZE:
            finalized.add(stream)
            if len(finalized) == blocks * groups:
                break
    start = min((record.nanoseconds for record in found), default=0)
    return [record._replace(nanoseconds=record.nanoseconds - start) for record in found]


def chrome_trace(words: NDArray[Any], events: Sequence[str] | Mapping[int, str] = ()) -> dict[str, Any]:
    """Trace Event JSON, with a process for each block and a track for each of its groups' events."""
    names = events if isinstance(events, Mapping) else dict(enumerate(events))
    marks = sorted((each for each in records(words) if each.kind in _PHASES), key=lambda each: each.nanoseconds)
    tracks = {track: number for number, track in enumerate(sorted({each[:3] for each in marks}), 1)}

    def name(event: int) -> str:
        return names.get(event, f"event {event}")

    # Perfetto keeps process 0 and thread 0 for the idle task.
    entries: list[dict[str, Any]] = [
        {"ph": "M", "name": "process_name", "pid": block + 1, "args": {"name": f"block {block}"}}
        for block in dict.fromkeys(block for block, _, _ in tracks)
    ]
    entries += [
        {
            "ph": "M",
            "name": "thread_name",
            "pid": block + 1,
            "tid": tid,
            "args": {"name": f"group {group}: {name(event)}"},
        }
        for (block, group, event), tid in tracks.items()
    ]
    entries += [
        {
            "ph": _PHASES[mark.kind],
            "name": name(mark.event),
            "pid": mark.block + 1,
            "tid": tracks[mark[:3]],
            "ts": mark.nanoseconds / 1000,
        }
        for mark in marks
    ]
    return {"displayTimeUnit": "ns", "traceEvents": entries}
