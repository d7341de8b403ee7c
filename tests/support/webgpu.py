"""One WebGPU device for all tests."""

import functools

import pytest

from loomtune.tuner import build, devices
from loomtune.tuner.run import run_built


@functools.cache
def _open():
    return devices.open_device("webgpu") if devices.count("webgpu") else None


def device():
    return _open() or pytest.skip("no WebGPU adapter: install wgpu and mesa-vulkan-drivers")


def run_program(program, arrays, sizes=(), target=None):
    """Gives copies of the arrays, updated."""
    target, arrays = target or device().info.target, [array.copy() for array in arrays]
    run_built(device(), build.compile_draft(build.draft(program, target), target), arrays, sizes)
    return arrays
