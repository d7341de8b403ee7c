"""A WebGPU adapter, through wgpu."""

from __future__ import annotations

import functools
import itertools
import math
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import wgpu
from numpy.typing import NDArray
from wgpu.backends.wgpu_native import lib

from loomtune.compiler.codegen.wgsl import END_OF_KERNEL, LONGEST_ROW, Interface, interface_of
from loomtune.compiler.errors import RefusalError
from loomtune.tuner.devices.base import Device, padded
from loomtune.tuner.devices.webgpu_adapters import adapters, open_adapter, target_of
from loomtune.tuner.devices.webgpu_clock import PACE_GRID, PACE_SHADER, Pacer
from loomtune.tuner.records import DeviceInfo, compiler_version
from loomtune.tuner.runtime.plan import Plan, evaluate

if TYPE_CHECKING:
    from loomtune.tuner.build import Built

_USAGE = wgpu.BufferUsage
_PATTERN_BYTES = 2**22
_MOST_TIMESTAMPS = 4096

# Mesa's software renderer stops looping, without a word, once a thread has made 65,535 iterations in all. From then on
# every loop ends after one pass, which a last loop of two passes can tell.
_LOOP_LIMIT = 65535
_STATUS = "@group(0) @binding({binding}) var<storage, read_write> status: array<atomic<u32>>;\n"
_LOOP_CHECK = """var passes = 0u;
  loop { passes++; continuing { break if passes >= min(arrayLength(&status), 2u); } }
  if passes < 2u { atomicStore(&status[0], 1u); }"""


def count() -> int:
    return len(adapters())


class _Program(NamedTuple):
    plan: Plan
    interface: Interface
    layouts: list[Any]
    pipelines: list[Any]


class _Dispatch(NamedTuple):
    pipeline: Any
    bindings: Any
    grid: tuple[int, int]


class WebGpuDevice(Device):
    def __init__(self, ordinal: int = 0) -> None:
        adapter = adapters()[ordinal]
        self._device = open_adapter(adapter)
        self._queue = self._device.queue
        self._limits = self._device.limits
        self._is_llvmpipe = "llvmpipe" in adapter.info["device"]
        # Every dispatch may write this, which also keeps wgpu from overlapping them.
        self._status = self.allocate(16)
        self._is_unchecked = False
        self._patterns: dict[int, Any] = {}
        about = adapter.info
        self._pacer = None if about["adapter_type"] == "CPU" else Pacer(self._run_pace)
        self.info = DeviceInfo(
            target_of(adapter, self._device),
            about["device"],
            f"webgpu-{ordinal}",
            compiler_version(),
            f"wgpu {wgpu.__version__}, {about['backend_type']} {about['description']}".strip(),
            # WebGPU does not tell how much memory there is.
            min(4 * self._limits["max-buffer-size"], 2**33),
        )

    def allocate(self, nbytes: int) -> Any:
        largest = min(self._limits["max-buffer-size"], self._limits["max-storage-buffer-binding-size"])
        if nbytes > largest:
            raise MemoryError(f"a buffer of {nbytes / 2**20:.0f} MiB exceeds the adapter's {largest / 2**20:.0f} MiB")
        try:
            return self._device.create_buffer(size=nbytes, usage=_USAGE.STORAGE | _USAGE.COPY_SRC | _USAGE.COPY_DST)
        except wgpu.GPUError as error:
            raise MemoryError(f"the adapter has no room for {nbytes / 2**20:.0f} MiB more") from error

    def free(self, memory: Any) -> None:
        # A write is held back until the next submission, which would find its buffer gone.
        self._queue.submit([])
        memory.destroy()

    def upload(self, memory: Any, array: NDArray[Any]) -> None:
        data = array.reshape(-1).view(np.uint8)
        # Transfers move whole words.
        if whole := data.size - data.size % 4:
            self._queue.write_buffer(memory, 0, data[:whole])
        if whole < data.size:
            rest = bytes(self._queue.read_buffer(memory, whole, 4))[data.size - whole :]
            self._queue.write_buffer(memory, whole, data[whole:].tobytes() + rest)

    def download(self, memory: Any, array: NDArray[Any]) -> None:
        self._check_loops()
        data = self._queue.read_buffer(memory, 0, padded(array.nbytes))
        array.reshape(-1).view(np.uint8)[:] = np.frombuffer(data, np.uint8, array.nbytes)

    def fill(self, memory: Any, byte: int, nbytes: int) -> None:
        if byte not in self._patterns:
            self._patterns[byte] = self.allocate(_PATTERN_BYTES)
            self.upload(self._patterns[byte], np.full(_PATTERN_BYTES, byte, np.uint8))
        encoder = self._device.create_command_encoder()
        for start in range(0, nbytes, _PATTERN_BYTES):
            encoder.copy_buffer_to_buffer(self._patterns[byte], 0, memory, start, min(nbytes - start, _PATTERN_BYTES))
        self._queue.submit([encoder.finish()])

    def copy(self, to: Any, source: Any, nbytes: int) -> None:
        encoder = self._device.create_command_encoder()
        encoder.copy_buffer_to_buffer(source, 0, to, 0, nbytes)
        self._queue.submit([encoder.finish()])

    def load(self, built: Built) -> _Program:
        device, source, plan = self._device, built.source, built.plan
        interface, sizes = interface_of(source), len(plan["params"]) + len(plan["workspace"])
        if missing := set(interface["features"]) - set(device.features):
            what = "int64" if "shader-int64" in missing else "subgroups"
            raise RefusalError(f"this WebGPU adapter does not support {what}", code="unsupported")
        # One binding is the status.
        most = self._limits["max-storage-buffers-per-shader-stage"] - 1
        if (needed := max(map(len, interface["bindings"]), default=0)) > most:
            raise RefusalError(f"a kernel uses {needed} buffers, and this WebGPU adapter binds {most}", code="launch")
        if self._is_llvmpipe:
            source = source.replace(END_OF_KERNEL, _LOOP_CHECK) + _STATUS.format(binding=sizes + 1)
        module = device.create_shader_module(code=source)
        program = _Program(plan, interface, [], [])
        for kernel, bindings in zip(plan["kernels"], interface["bindings"], strict=True):
            kinds = {place: "storage" if is_written else "read-only-storage" for place, is_written in bindings}
            entries = [
                {"binding": place, "visibility": wgpu.ShaderStage.COMPUTE, "buffer": {"type": kind}}
                for place, kind in (kinds | {sizes: "uniform", sizes + 1: "storage"}).items()
            ]
            program.layouts.append(device.create_bind_group_layout(entries=entries))
            layout = device.create_pipeline_layout(bind_group_layouts=program.layouts[-1:])
            stage = {"module": module, "entry_point": kernel["name"]}
            program.pipelines.append(device.create_compute_pipeline(layout=layout, compute=stage))
        if self._is_llvmpipe:
            self._compile_now(program, sizes)
        return program

    def _compile_now(self, program: _Program, buffers: int) -> None:
        """The software renderer compiles at the first dispatch, which would pass for a kernel that hangs."""
        zeros = self._device.create_buffer(size=16, usage=_USAGE.STORAGE | _USAGE.UNIFORM | _USAGE.INDIRECT)
        encoder = self._device.create_command_encoder()
        compute = encoder.begin_compute_pass()
        for number, used in enumerate(program.interface["bindings"]):
            stand_ins = {place: self._status if is_written else zeros for place, is_written in used}
            compute.set_pipeline(program.pipelines[number])
            compute.set_bind_group(0, self._bind_group(program.layouts[number], stand_ins | {buffers: zeros}))
            compute.dispatch_workgroups_indirect(zeros, 0)
        compute.end()
        self._queue.submit([encoder.finish()])
        self.synchronize()

    def _bind_group(self, layout: Any, buffers: dict[int, Any]) -> Any:
        """The status follows the sizes, which come last."""
        entries = [
            {"binding": place, "resource": {"buffer": buffer}}
            for place, buffer in (buffers | {max(buffers) + 1: self._status}).items()
        ]
        return self._device.create_bind_group(layout=layout, entries=entries)

    def unload(self, program: _Program) -> None:
        program.pipelines.clear()

    def bind(self, program: _Program, memories: Sequence[Any], sizes: Sequence[int]) -> list[_Dispatch]:
        if sum(factor * math.prod(sizes[n] for n in term) for factor, term in program.interface["reach"]) >= 2**31:
            raise RefusalError("at these sizes an index may exceed the 32 bits that WebGPU has", code="launch")
        words = np.zeros(padded(4 * len(sizes)) // 4, np.int32)
        words[: len(sizes)] = sizes
        uniform = {len(memories): self._device.create_buffer_with_data(data=words, usage=_USAGE.UNIFORM)}
        dispatches = []
        for number, kernel in enumerate(program.plan["kernels"]):
            if (grid := evaluate(kernel["grid"], sizes)) <= 0:
                continue
            used = {place: memories[place] for place, _ in program.interface["bindings"][number]}
            bindings = self._bind_group(program.layouts[number], used | uniform)
            rows = -(-grid // LONGEST_ROW)
            dispatches.append(_Dispatch(program.pipelines[number], bindings, (-(-grid // rows), rows)))
        return dispatches

    def _encode(self, encoder: Any, calls: Sequence[list[_Dispatch]], timestamps: Any = None) -> None:
        compute = encoder.begin_compute_pass(timestamp_writes=timestamps)
        current = None
        for pipeline, bindings, grid in itertools.chain(*calls):
            if pipeline is not current:
                compute.set_pipeline(current := pipeline)
            compute.set_bind_group(0, bindings)
            compute.dispatch_workgroups(*grid)
        compute.end()
        self._is_unchecked = self._is_llvmpipe

    def launch(self, call: list[_Dispatch]) -> None:
        self._encode(encoder := self._device.create_command_encoder(), [call])
        self._queue.submit([encoder.finish()])

    def _check_loops(self) -> None:
        if self._is_unchecked:
            self.synchronize()

    def synchronize(self) -> None:
        self._is_unchecked = False
        if any(self._queue.read_buffer(self._status)):
            self._queue.write_buffer(self._status, 0, bytes(16))
            raise RefusalError(
                f"a thread makes more than {_LOOP_LIMIT} loop iterations, which Mesa's software renderer cannot",
                code="launch",
            )

    def time(self, calls: Sequence[list[_Dispatch]], replays: int) -> list[float]:
        if "timestamp-query" not in self._device.features:
            return [self._time_on_host(calls) for _ in range(replays)]
        # A single replay is a check, or of a kernel long enough to raise the clock itself.
        if self._pacer and replays > 1:
            self._pacer.warm()
        return self._time_on_device(calls, replays)

    @functools.cached_property
    def _pace(self) -> _Dispatch:
        stage = {"module": self._device.create_shader_module(code=PACE_SHADER)}
        pipeline = self._device.create_compute_pipeline(layout="auto", compute=stage)
        entries = [{"binding": 0, "resource": {"buffer": self.allocate(16)}}]
        bindings = self._device.create_bind_group(layout=pipeline.get_bind_group_layout(0), entries=entries)
        return _Dispatch(pipeline, bindings, PACE_GRID)

    def _run_pace(self, launches: int) -> float:
        """In three passes, since a pass costs the host about as long as one launch takes."""
        each = -(-launches // 3)
        return min(self._time_on_device([[self._pace] * each], 3)) / each

    def _time_on_device(self, calls: Sequence[list[_Dispatch]], replays: int) -> list[float]:
        if 2 * replays > _MOST_TIMESTAMPS:
            return self._time_on_device(calls, replays // 2) + self._time_on_device(calls, replays - replays // 2)
        queries = self._device.create_query_set(type="timestamp", count=2 * replays)
        results = self._device.create_buffer(size=16 * replays, usage=_USAGE.QUERY_RESOLVE | _USAGE.COPY_SRC)
        encoder = self._device.create_command_encoder()
        for first in range(0, 2 * replays, 2):
            places = {"beginning_of_pass_write_index": first, "end_of_pass_write_index": first + 1}
            self._encode(encoder, calls, {"query_set": queries, **places})
        encoder.resolve_query_set(queries, 0, 2 * replays, results, 0)
        self._queue.submit([encoder.finish()])
        ticks = np.frombuffer(self._queue.read_buffer(results), np.int64)
        self._check_loops()
        # wgpu's Python layer does not expose the length of a tick.
        tick = lib.wgpuQueueGetTimestampPeriod(self._queue._internal) / 1e9
        return [float(each) * tick for each in ticks[1::2] - ticks[::2]]

    def _time_on_host(self, calls: Sequence[list[_Dispatch]]) -> float:
        self._encode(encoder := self._device.create_command_encoder(), calls)
        commands = encoder.finish()
        self.synchronize()
        start = time.perf_counter()
        self._queue.submit([commands])
        self.synchronize()
        return time.perf_counter() - start
