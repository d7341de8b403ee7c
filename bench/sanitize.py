"""Launches a board's winners once each, in one process, for compute-sanitizer to watch.

    compute-sanitizer --tool memcheck --error-exitcode 1 python bench/sanitize.py results/winners.jsonl

With --conformance it also launches a conformance folder's cases that bind threads. Each name is printed before its
launch, so a report belongs to the name above it. Buffers have their exact sizes.
"""

from __future__ import annotations

import argparse
import fnmatch
import json
import math
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from loomtune.compiler.errors import RefusalError
from loomtune.compiler.ir.dtypes import size_of
from loomtune.compiler.script import parse
from loomtune.compiler.target import Target
from loomtune.tuner import build, devices, nvshmem
from loomtune.tuner.devices.base import Device
from loomtune.tuner.run import Array, converted
from loomtune.tuner.runtime.plan import evaluate, infer_sizes


class Launch(NamedTuple):
    name: str
    draft: build.Built
    # By parameter. The others hold zeros, which are in range as subscripts.
    inputs: dict[str, Array]
    sizes: dict[str, int]


def winners(path: Path) -> Iterator[Launch]:
    for winner in map(json.loads, path.read_text().splitlines()):
        yield Launch(winner["row"], build.Built(winner["plan"], winner["source"], b"", ""), {}, winner["sizes"])


def threaded_cases(folder: Path, target: Target) -> Iterator[Launch]:
    for name, case in json.loads((folder / "cases.json").read_text()).items():
        if not case.get("threads") or case["expect"] == "refuse":
            continue
        path = folder / "modules" / f"{case['module']}.py"
        schedule = (folder / "schedules" / case["schedule"]).read_text() if "schedule" in case else ""
        inputs = {
            key.partition("__")[2]: array for key, array in np.load(path.with_suffix(".npz")).items() if "in__" in key
        }
        with suppress(RefusalError):
            for function in parse(path.read_bytes()).functions.values():
                draft = build.draft(build.prepare(function, target, schedule), target)
                # NVSHMEM maps its heap in ways that the sanitizer does not follow.
                if not nvshmem.is_needed(draft.source):
                    yield Launch(name, draft, inputs, {})


def run(device: Device, built: build.Built, inputs: dict[str, Array], given: dict[str, int]) -> int:
    """Gives the workspace's size in bytes."""
    params = built.plan["params"]
    shapes = [inputs[each["name"]].shape if each["name"] in inputs else None for each in params]
    sizes = infer_sizes(built.plan, shapes, given)
    counts = [math.prod(evaluate(size, sizes) for size in each["shape"]) * size_of(each["dtype"]) for each in params]
    workspace = [evaluate(each["nbytes"], sizes) for each in built.plan["workspace"]]
    memories = [device.allocate(max(nbytes, 1)) for nbytes in (*counts, *workspace)]
    for memory, nbytes in zip(memories, (*counts, *workspace), strict=True):
        device.fill(memory, 0, nbytes)
    for memory, param in zip(memories, params, strict=False):
        if (name := param["name"]) in inputs:
            device.upload(memory, converted(name, inputs[name], param["dtype"]))
    device.launch(device.bind(program := device.load(built), memories, sizes))
    device.unload(program)
    for memory in memories:
        device.free(memory)
    return sum(workspace)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("winners", type=Path, nargs="*", help="winners.jsonl files of board.py")
    parser.add_argument("--conformance", type=Path)
    parser.add_argument("--rows", default="*", help="a pattern of names")
    options = parser.parse_args()
    device = devices.open_device("cuda")
    target = device.info.target
    launches = [*threaded_cases(options.conformance, target)] if options.conformance else []
    launches += [launch for path in options.winners for launch in winners(path)]
    launches = [launch for launch in launches if fnmatch.fnmatch(launch.name, options.rows)]
    with ThreadPoolExecutor() as threads:
        builts = threads.map(lambda launch: build.compile_draft(launch.draft, target), launches)
        for launch, built in zip(launches, builts, strict=True):
            print(launch.name, end=" ", flush=True)
            start = time.perf_counter()
            workspace = run(device, built, launch.inputs, launch.sizes)
            print(
                f"{len(built.plan['kernels'])} kernels, {workspace} B of workspace, {time.perf_counter() - start:.1f} s"
            )
    print(f"{len(launches)} launches ended")


if __name__ == "__main__":
    main()
