"""A rough model of a GPU kernel's time. It only orders candidates: measurement decides among them."""

from __future__ import annotations

from typing import NamedTuple

from loomtune.compiler.target import Target

LAUNCH_US = 1.5
# Device memory's latency under load.
ROUND_TRIP_US = 0.8
MOST_REGISTERS = 255
_MOST_BLOCKS_PER_PROCESSOR = 32
_RESERVED_SHARED_BYTES = 1024
# How much more than its share of the bandwidth one multiprocessor can draw.
_BURST = 2.7
# What is lost of an uneven last wave and of a block's life as the grid drains, and the time to start a block.
_UNEVEN, _TAIL, _DISPATCH_US = 0.22, 0.04, 0.07
# Memory, instructions, latency and dispatch overlap imperfectly: their times combine by a norm of this order.
_BLEND = 2.4


class Footprint(NamedTuple):
    threads: int
    registers: int = 32
    shared_bytes: int = 0

    def resident_blocks(self, target: Target) -> int:
        """How many blocks one multiprocessor holds; 0 if not even one."""
        if self.registers > MOST_REGISTERS or self.threads > target.threads_per_block:
            return 0
        threads = -(-self.threads // 32) * 32
        return min(
            _MOST_BLOCKS_PER_PROCESSOR,
            target.threads_per_processor // threads,
            target.registers_per_processor // (threads * -(-self.registers // 8) * 8),
            (target.shared_bytes_per_block + _RESERVED_SHARED_BYTES) // (self.shared_bytes + _RESERVED_SHARED_BYTES),
        )


def shared_bytes_each(target: Target, blocks: int) -> int:
    """The shared memory that each block may use if this many are to share a multiprocessor."""
    return (target.shared_bytes_per_block + _RESERVED_SHARED_BYTES) // blocks - _RESERVED_SHARED_BYTES


def streaming_time(
    target: Target, footprint: Footprint, blocks: int, traffic: float, instructions: float, latency_us: float
) -> float:
    """`instructions` counts all threads', and `latency_us` is how long one block would take on an idle device."""
    resident = footprint.resident_blocks(target)
    if not resident:
        return float("inf")
    share = -(-blocks // target.processors) * target.processors / blocks
    memory = traffic / target.bytes_per_second * 1e6 * max(share / _BURST, 1 + (share - 1) * _UNEVEN)
    issue = instructions / (target.float32_flops / 2) * 1e6 * share
    waves = -(-blocks // (resident * target.processors))
    dispatch = blocks / target.processors * _DISPATCH_US
    tail = _TAIL * max(latency_us, memory / waves, issue / waves) * (waves > 1)
    busy = sum(part**_BLEND for part in (memory, issue, waves * latency_us, dispatch)) ** (1 / _BLEND)
    return LAUNCH_US + float(busy) + tail
