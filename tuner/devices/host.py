"""What this machine's processor offers."""

from __future__ import annotations

import functools
import math
import os
import platform
import re
from pathlib import Path

from loomtune.compiler.target import CPU, Target

# Rough figures for one core. They order a rule's options and never stop a search.
_BYTES_PER_SECOND_PER_CORE = 1.5e10
_CYCLES_PER_SECOND = 3e9


def _read(path: str) -> str:
    try:
        return Path(path).read_text()
    except OSError:
        return ""


@functools.cache
def _processor_field(name: str) -> str:
    found = re.search(rf"^{name}\s*: (.*)$", _read("/proc/cpuinfo"), re.MULTILINE)
    return found[1] if found else ""


def usable_cores() -> int:
    """The cores that this process may run on, within its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota = re.match(r"(\d+) (\d+)", _read("/sys/fs/cgroup/cpu.max"))
    return min(cores, math.ceil(int(quota[1]) / int(quota[2]))) if quota else cores


def host_model() -> str:
    cores = usable_cores()
    return f"{_processor_field('model name') or platform.machine()} ({cores} core{'s' * (cores > 1)})"


def host_memory_bytes() -> int:
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    limit = _read("/sys/fs/cgroup/memory.max").strip()
    return min(physical, int(limit)) if limit.isdigit() else physical


@functools.cache
def host_target() -> Target:
    cores, flags = usable_cores(), _processor_field("flags").split()
    vector_bytes = 64 if "avx512f" in flags else 32 if "avx2" in flags else 16
    cache = re.match(r"(\d+)K", _read("/sys/devices/system/cpu/cpu0/cache/index2/size"))
    return CPU._replace(
        processors=cores,
        vector_bytes=vector_bytes,
        cache_bytes=int(cache[1]) * 1024 if cache else CPU.cache_bytes,
        bytes_per_second=_BYTES_PER_SECOND_PER_CORE * min(cores, 8),
        # Two fused multiply-adds a cycle, of two operations on each four-byte lane.
        float32_flops=cores * vector_bytes * _CYCLES_PER_SECOND,
    )
