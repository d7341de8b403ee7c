"""What the compiler and the rules know of a device."""

from __future__ import annotations

from typing import NamedTuple

WARP = 32


class Target(NamedTuple):
    """The defaults describe an H100, which is also what the emulator models. Devices report their own."""

    kind: str = "cuda"
    capability: int = 90
    # Multiprocessors, or CPU cores.
    processors: int = 132
    # Lanes that can shuffle together; 1 where there are no shuffles.
    warp: int = WARP
    threads_per_block: int = 1024
    threads_per_processor: int = 2048
    registers_per_processor: int = 65536
    shared_bytes_per_block: int = 232448
    largest_cluster: int = 16
    vector_bytes: int = 16
    # The GPU's L2, or one CPU core's.
    cache_bytes: int = 50 * 2**20
    bytes_per_second: float = 3.05e12
    float32_flops: float = 67e12
    tensor_flops: float = 800e12

    @property
    def is_gpu(self) -> bool:
        return self.kind != "cpu"


CUDA = Target()
CPU = Target("cpu", 0, 1, 1, 1, 1, 0, 0, 1, 32, 2**19, 2e10, 1e11, 0.0)
WEBGPU = Target("webgpu", 0, 32, 1, 256, 1024, 65536, 2**14, 1, tensor_flops=0.0)
